//! One session on the running server.

use handler_host::session::Status;
use handler_host::{Error, ErrorKind};
use http_body_util::BodyExt;
use hyper::Method;
use hyper::body::Incoming;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::Client;

pub(super) struct Remote {
    pub(super) client: Client,
    pub(super) name: String,
    path: String,
}

impl Remote {
    pub(super) fn new(client: Client, name: &str) -> Self {
        // The server judges the name; here it only must not change the path.
        let encoded: String = name.bytes().map(|byte| format!("%{byte:02X}")).collect();
        Self { client, name: name.to_owned(), path: format!("/v1/sessions/{encoded}") }
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, method: Method, route: &str, body: Value) -> Result<T, Error> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        parse(&self.client.fetch(method, &format!("{}{route}", self.path), body).await?)
    }

    pub(super) async fn input(&self, input: Value) -> Result<Status, Error> {
        self.ask(Method::POST, "/input", input).await
    }

    /// The session's status, if the server knows it.
    pub(super) async fn status(&self) -> Result<Option<Status>, Error> {
        match self.ask(Method::GET, "", Value::Null).await {
            Err(error) if error.type_name.as_deref() == Some("NotFound") => Ok(None),
            status => status.map(Some),
        }
    }

    pub(super) async fn events(&self) -> Result<Events<'_>, Error> {
        let response = self.client.send(Method::GET, &format!("{}/events", self.path), &[], "").await?;
        Ok(Events { client: &self.client, body: response.into_body(), buffer: Vec::new() })
    }
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let unreadable = |why| Error::new(ErrorKind::Internal, format!("cannot read the server's answer: {why}"));
    serde_json::from_slice(json).map_err(unreadable)
}

pub(super) enum Event {
    Output(String),
    Status(Status),
}

pub(super) struct Events<'a> {
    client: &'a Client,
    body: Incoming,
    buffer: Vec<u8>,
}

impl Events<'_> {
    /// The next event. The stream's end is an error, since only the server's own end causes it.
    pub(super) async fn next(&mut self) -> Result<Event, Error> {
        #[derive(Deserialize)]
        struct Output {
            text: String,
        }
        loop {
            let Some(end) = self.buffer.windows(2).position(|pair| pair == b"\n\n") else {
                let frame = self.body.frame().await.ok_or_else(|| self.client.lost("it has stopped"))?;
                let frame = frame.map_err(|why| self.client.lost(why))?;
                self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
                continue;
            };
            let event: Vec<u8> = self.buffer.drain(..end + 2).collect();
            let field = |name: &[u8]| event.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(name));
            match (field(b"event: "), field(b"data: ")) {
                (Some(b"output"), Some(data)) => return Ok(Event::Output(parse::<Output>(data)?.text)),
                (Some(b"status"), Some(data)) => return parse(data).map(Event::Status),
                _ => {}
            }
        }
    }
}
