//! Talks to the `handler serve` that uses a data folder, over TCP or a Unix socket.

use std::path::Path;

use bytes::Bytes;
use handler_host::{Error, ErrorKind};
use handler_server::{Address, StateFile, Token};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::Deserialize;

use crate::settings::Settings;

pub(crate) struct Client {
    address: Address,
    token: Token,
}

impl Client {
    /// The running server whose data folder is `data`, else that of the settings, else the usual one.
    pub(crate) fn find(settings: &Settings, data: Option<&Path>) -> Result<Self, Error> {
        let folder = data.map(Path::to_owned).or_else(|| settings.sections.serve.data_folder(&settings.places()));
        let folder = folder.ok_or_else(|| {
            unavailable("there is no data folder, as HOME is not set").with_hint("name the server's with --data")
        })?;
        let contact = StateFile::find(&folder)?.ok_or_else(|| {
            unavailable(format!("no server is running with the data folder {}", folder.display()))
                .with_hint("start one with `handler serve`, or name its folder with --data")
        })?;
        let token = contact.token.map_or_else(Token::from_env, |token| Ok(Some(token)))?.ok_or_else(|| {
            unavailable("the server was given its token, so it did not store it")
                .with_hint("set HANDLER_TOKEN here too")
        })?;
        Ok(Self { address: contact.address, token })
    }

    /// Sends a request on a connection of its own, and gives the response as it streams in. A status other than 2xx
    /// becomes the error that the server gave. Dropping the future or the response hangs up.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        json: impl Into<Bytes>,
    ) -> Result<Response<Incoming>, Error> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::HOST, "localhost")
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token.expose()))
            .header(header::CONTENT_TYPE, "application/json");
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request = request.body(Full::new(json.into()));
        let request = request.map_err(|why| crate::exit::invalid(format!("cannot ask for {path:?}: {why}")))?;
        let stream = TokioIo::new(self.address.connect().await.map_err(|why| self.lost(why))?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(stream).await.map_err(|why| self.lost(why))?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await.map_err(|why| self.lost(why))?;
        let is_granted = response.status().is_success() || response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if is_granted { Ok(response) } else { Err(self.refusal(response).await) }
    }

    /// Opens a connection that speaks the connection protocol.
    pub(crate) async fn upgrade(&self) -> Result<TokioIo<Upgraded>, Error> {
        let headers = [("connection", "upgrade"), ("upgrade", "handler/1")];
        let response = self.send(Method::GET, "/v1/connect", &headers, "").await?;
        hyper::upgrade::on(response).await.map(TokioIo::new).map_err(|why| self.lost(why))
    }

    /// As [`Self::send`], for the whole body.
    pub(crate) async fn fetch(&self, method: Method, path: &str, json: impl Into<Bytes>) -> Result<Bytes, Error> {
        self.body(self.send(method, path, &[], json).await?).await
    }

    /// The error for a connection that failed.
    pub(crate) fn lost(&self, why: impl std::fmt::Display) -> Error {
        unavailable(format!("cannot talk to the server at {}: {why}", self.address))
    }

    async fn body(&self, response: Response<Incoming>) -> Result<Bytes, Error> {
        response.collect().await.map(|body| body.to_bytes()).map_err(|why| self.lost(why))
    }

    async fn refusal(&self, response: Response<Incoming>) -> Error {
        #[derive(Deserialize)]
        struct Refusal {
            error: Error,
        }
        let status = response.status();
        let refusal = self.body(response).await.ok().and_then(|body| serde_json::from_slice::<Refusal>(&body).ok());
        refusal.map_or_else(|| self.lost(format_args!("it answered {status}")), |refusal| refusal.error)
    }
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}
