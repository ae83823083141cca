//! Reaches a Temporal service, and says plainly why it cannot.

use std::time::Duration;

use handler_host::{Error, ErrorKind, Secret};
use temporalio_client::errors::ClientConnectError;
use temporalio_client::tonic::{Code, Status};
use temporalio_client::{ClientTlsOptions, Connection, ConnectionOptions, TlsOptions, Url};
use temporalio_sdk_core::{CoreRuntime, Worker, WorkerConfig, WorkerValidationError, init_worker};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Temporal's default limit on a payload, for a service that does not state its own.
const USUAL_PAYLOAD: usize = 2 << 20;
/// What fits in one gRPC message of Temporal's, beside the task's token.
const LARGEST_PAYLOAD: usize = (4 << 20) - (64 << 10);

/// A Temporal service, and how to prove who we are to it.
pub struct Target {
    /// `HOST:PORT`.
    pub address: String,
    /// The namespace of the task queue.
    pub namespace: String,
    /// Without it, the connection is plain.
    pub tls: Option<Tls>,
    /// Sent with every request, as a bearer token.
    pub api_key: Option<Secret>,
}

/// The TLS side of a [`Target`]. Certificates and keys are PEM.
pub struct Tls {
    /// The authorities to trust in place of the system's.
    pub authorities: Option<Vec<u8>>,
    /// The name on the service's certificate, if it is not the address's host.
    pub server_name: Option<String>,
    /// Our certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Target {
    /// Checks the address, so that a slip is reported before anything slow is done.
    pub fn check(&self) -> Result<(), Error> {
        self.url().map(drop)
    }

    fn url(&self) -> Result<Url, Error> {
        let has_port = self.address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let url = Url::parse(&format!("{scheme}://{}", self.address)).ok();
        // The address is not quoted, as it might hold a password.
        url.filter(|_| has_port && !self.address.contains(['/', '\\', '@', '?', '#'])).ok_or_else(|| {
            Error::new(ErrorKind::InvalidRequest, "Temporal's address is not HOST:PORT")
                .with_hint("write it as in localhost:7233, and ask for TLS with --tls")
        })
    }

    fn unreachable(&self, cause: &str) -> Error {
        let hint = match self.tls {
            Some(_) => "check the address, that the service uses TLS, and --tls-ca, --tls-server-name and --tls-cert",
            None => "check the address, and pass --tls if the service uses TLS",
        };
        Error::new(ErrorKind::Unavailable, format!("cannot reach Temporal at {}: {cause}", self.address))
            .with_hint(hint)
    }

    pub(super) fn refused(&self, status: &Status) -> Error {
        let Self { address, namespace, .. } = self;
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => {
                Error::new(ErrorKind::Denied, format!("Temporal at {address} refused us: {}", status.message()))
                    .with_hint("check the namespace, and HANDLER_TEMPORAL_API_KEY or the client certificate")
            }
            Code::NotFound => {
                Error::new(ErrorKind::Unavailable, format!("Temporal at {address} has no namespace {namespace:?}"))
                    .with_hint("name one with --namespace")
            }
            _ => self.unreachable(&std::error::Error::source(status).map_or_else(|| status.message().into(), causes)),
        }
    }
}

impl Tls {
    fn options(&self) -> TlsOptions {
        let identity = self.identity.clone().map(|(certificate, key)| {
            ClientTlsOptions::builder().client_cert(certificate).client_private_key(key).build()
        });
        TlsOptions::builder()
            .maybe_server_root_ca_cert(self.authorities.clone())
            .maybe_domain(self.server_name.clone())
            .maybe_client_tls_options(identity)
            .build()
    }
}

/// A worker that has not polled yet, and the largest payload that its namespace takes.
pub(super) async fn connect(
    target: &Target,
    runtime: &CoreRuntime,
    config: WorkerConfig,
) -> Result<(Worker, usize), Error> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, try_connect(target, runtime, config)).await;
    connected.unwrap_or_else(|_| Err(target.unreachable(&format!("no answer in {} s", CONNECT_TIMEOUT.as_secs()))))
}

async fn try_connect(target: &Target, runtime: &CoreRuntime, config: WorkerConfig) -> Result<(Worker, usize), Error> {
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let options = ConnectionOptions::new(target.url()?)
        .identity(format!("{}@{machine}", std::process::id()))
        .connect_timeout(CONNECT_TIMEOUT)
        .maybe_tls_options(target.tls.as_ref().map(Tls::options))
        .maybe_api_key(target.api_key.as_ref().map(|key| key.expose().to_owned()));
    let connection = Connection::connect(options.build()).await.map_err(|why| match &why {
        ClientConnectError::SystemInfoCallError(status) => target.refused(status),
        ClientConnectError::TonicTransportError(transport) => target.unreachable(&causes(transport)),
        _ => target.unreachable(&why.to_string()),
    })?;
    let worker = init_worker(runtime, config, connection).map_err(super::cannot_start)?;
    let namespace = worker.validate().await;
    let namespace =
        namespace.map_err(|WorkerValidationError::NamespaceDescribeError { source, .. }| target.refused(&source))?;
    let stated = namespace.limits.and_then(|limits| usize::try_from(limits.blob_size_limit_error).ok());
    Ok((worker, stated.filter(|bytes| *bytes > 0).unwrap_or(USUAL_PAYLOAD).min(LARGEST_PAYLOAD)))
}

/// An error and its causes on one line.
fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut texts: Vec<_> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    texts.dedup();
    texts.join(": ")
}
