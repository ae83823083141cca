//! The Model Context Protocol, over stdio and at `/mcp`. Only this file knows rmcp, which changes often.

mod answer;
mod artifacts;
mod cells;
mod handlers;
mod pages;
mod schemas;
mod scripts;
mod shells;
mod stdin;
mod tools;

use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::routing::any;
use base64::prelude::{BASE64_STANDARD, Engine};
use handler_host::{Error, ErrorKind};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, CustomRequest, CustomResult, ErrorCode,
    Implementation, ListResourcesResult, ListToolsResult, PaginatedRequestParams, ProgressNotificationParam,
    ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult, Resource, ResourceContents,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::answer::{Answer, LastLine};
use self::artifacts::Contents;
pub use self::tools::Tools;
use crate::Sidecar;

const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// How long the last results may take to leave before their streams are closed.
const LAST_RESULTS: Duration = Duration::from_millis(200);
/// How long an answer is kept for a client that lost its stream.
const KEPT_FOR_RESUMING: Duration = Duration::from_secs(60);
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];

/// The names under which `/mcp` answers, besides loopback's. A web page can point any other name at this machine.
#[derive(Debug, Clone, Default)]
pub struct McpAccess {
    /// `Host` headers, as `NAME` or `NAME:PORT`.
    pub hosts: Vec<String>,
    /// `Origin` headers, as `https://NAME:PORT`.
    pub origins: Vec<String>,
}

#[derive(Clone)]
struct Adapter {
    /// A reload replaces them, and its clients stay connected.
    tools: Arc<RwLock<Arc<Tools>>>,
    calls: TaskTracker,
}

impl Adapter {
    fn new(tools: Arc<Tools>) -> Self {
        Self { tools: Arc::new(RwLock::new(tools)), calls: TaskTracker::new() }
    }

    fn tools(&self) -> Arc<Tools> {
        self.tools.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// One account's `/mcp`.
#[derive(Clone)]
pub(crate) struct McpRoute {
    adapter: Adapter,
    service: StreamableHttpService<Adapter, LocalSessionManager>,
}

impl Tools {
    /// Serves one client on stdin and stdout, until it hangs up or `stop` resolves. Then ends all that it started.
    pub async fn serve_stdio(self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let tools = Arc::new(self);
        let failed = |why: &dyn std::fmt::Display| Error::new(ErrorKind::InvalidRequest, format!("MCP: {why}"));
        let serve = async {
            match Adapter::new(tools.clone()).serve((stdin::open(), tokio::io::stdout())).await {
                Ok(service) => service.waiting().await.map(drop).map_err(|why| failed(&why)),
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
                Err(why) => Err(failed(&why)),
            }
        };
        let served = tokio::select! { served = serve => served, () = stop => Ok(()) };
        tokio::join!(tools.stop_scripts(), tools.sessions.shutdown());
        tools.host.shutdown().await;
        served
    }

    /// On a server, counts this much data, as base64, for as long as an answer that holds it is kept.
    async fn make_room(&self, bytes: usize) -> Result<(), Error> {
        let Some(sidecar) = &self.sidecar else { return Ok(()) };
        sidecar.count_kept(bytes.div_ceil(3) * 4, KEPT_FOR_RESUMING).await
    }
}

impl McpRoute {
    /// Once `ending` is cancelled, the tool calls in flight may finish, and the clients are then let go.
    pub(crate) fn new(tools: Tools, access: McpAccess, sidecar: &Sidecar, ending: &CancellationToken) -> Self {
        let (adapter, closed) = (Adapter::new(Arc::new(tools)), CancellationToken::new());
        let origins = LOOPBACK.iter().flat_map(|host| [format!("http://{host}:*"), format!("https://{host}:*")]);
        let config = StreamableHttpServerConfig::default()
            .with_allowed_hosts(LOOPBACK.map(String::from).into_iter().chain(access.hosts))
            .with_allowed_origins(origins.chain(access.origins))
            .with_max_request_body_bytes(usize::try_from(sidecar.options.max_body).unwrap_or(usize::MAX))
            .with_cancellation_token(closed.clone());
        let mut clients = LocalSessionManager::default();
        // A person may think for a long time between two calls.
        clients.session_config.keep_alive = Some(Duration::from_secs(3600));
        clients.session_config.completed_cache_ttl = KEPT_FOR_RESUMING;

        let (last, calls) = (adapter.clone(), adapter.calls.clone());
        // Short of the drain's own limit, so that the scripts' endings get on record.
        let (ending, timeout) = (ending.clone(), sidecar.options.drain_timeout);
        let patience = timeout.saturating_sub(Duration::from_secs(3)).max(timeout / 2);
        sidecar.tasks.spawn(async move {
            ending.cancelled().await;
            calls.close();
            let was_busy = !calls.is_empty();
            let _ = tokio::time::timeout(patience, calls.wait()).await;
            last.tools().stop_scripts().await;
            if was_busy {
                tokio::time::sleep(LAST_RESULTS).await;
            }
            closed.cancel();
        });
        let for_client = adapter.clone();
        Self { adapter, service: StreamableHttpService::new(move || Ok(for_client.clone()), Arc::new(clients), config) }
    }

    pub(crate) fn replace_tools(&self, tools: Tools) {
        let mut current = self.adapter.tools.write().unwrap_or_else(PoisonError::into_inner);
        *current = Arc::new(tools.succeeding(&current));
    }

    pub(crate) fn routes(&self) -> Router<Arc<Sidecar>> {
        let service = self.service.clone();
        let answer = async move |request: Request| {
            let ends_session = request.method() == Method::DELETE;
            let mut response = service.handle(request).await;
            // The official Python client takes 202 for a failure.
            if ends_session && response.status() == StatusCode::ACCEPTED {
                *response.status_mut() = StatusCode::NO_CONTENT;
            }
            response
        };
        Router::new().route("/mcp", any(answer))
    }
}

impl ServerHandler for Adapter {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_resources().enable_tools().build())
            .with_server_info(Implementation::new("handler", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.tools().instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = serde_json::from_value(self.tools().list().await.into());
        tools.map(ListToolsResult::with_all_items).map_err(|why| ErrorData::internal_error(why.to_string(), None))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (_in_flight, last_line) = (self.calls.token(), LastLine::default());
        let tools = self.tools();
        let call = tools.call(&request.name, request.arguments.unwrap_or_default().into(), &last_line);
        // This is not the task that read the HTTP request.
        let head = context.extensions.get::<axum::http::request::Parts>();
        let call = crate::traces::within(head.and_then(|head| crate::traces::from_headers(&head.headers)), call);
        // Dropping a call kills what it started.
        let answer = tokio::select! {
            answer = call => answer,
            () = context.ct.cancelled() => Some(Error::new(ErrorKind::Cancelled, "the call was cancelled").into()),
            never = report_progress(&context, &last_line) => never,
        };
        let unknown = || ErrorData::invalid_params(format!("there is no tool named {:?}", request.name), None);
        let Answer { mut text, mut images, structured, is_error } = answer.ok_or_else(unknown)?;
        if let Err(error) = self.tools().make_room(images.iter().map(|(_, data)| data.len()).sum()).await {
            images.clear();
            text = format!("the images are left out: {error}\n{text}");
        }
        let images = images.into_iter().map(|(mime, data)| ContentBlock::image(BASE64_STANDARD.encode(data), mime));
        let mut result = CallToolResult::success([ContentBlock::text(text)].into_iter().chain(images).collect());
        (result.structured_content, result.is_error) = (structured, Some(is_error));
        Ok(result.into())
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        let artifacts = self.tools().registered().await.map_err(protocol_error)?;
        let resources = artifacts.into_iter().map(|artifact| {
            Resource::new(artifacts::uri(&artifact), artifact.path)
                .with_mime_type(artifact.mime)
                .with_size(artifact.size)
        });
        Ok(ListResourcesResult::with_all_items(resources.collect()))
    }

    async fn read_resource(
        &self,
        ReadResourceRequestParams { uri, .. }: ReadResourceRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let _in_flight = self.calls.token();
        let Some((mime, contents)) = self.tools().fetch(&uri).await.map_err(protocol_error)? else {
            return Err(ErrorData::resource_not_found(format!("no artifact is registered as {uri:?}"), None));
        };
        let contents = match contents {
            Contents::Text(text) => ResourceContents::text(text, uri),
            Contents::Base64(blob) => ResourceContents::blob(blob, uri),
        };
        Ok(ReadResourceResult::new(vec![contents.with_mime_type(mime)]).into())
    }

    async fn on_custom_request(
        &self,
        request: CustomRequest,
        _: RequestContext<RoleServer>,
    ) -> Result<CustomResult, ErrorData> {
        let cause = request.params.as_ref().and_then(|params| params["cause"].as_str());
        Err(match cause.filter(|_| request.method == stdin::UNREADABLE) {
            Some(cause) => ErrorData::parse_error(format!("the request cannot be read: {cause}"), None),
            None => ErrorData::new(ErrorCode::METHOD_NOT_FOUND, request.method, None),
        })
    }
}

fn protocol_error(error: Error) -> ErrorData {
    let message = crate::reply::with_hint(format_args!("{}: {error}", error.kind), &error);
    match error.kind {
        ErrorKind::InvalidRequest => ErrorData::invalid_params(message, None),
        _ => ErrorData::internal_error(message, None),
    }
}

/// Counts seconds, for a client that asked. It never returns.
async fn report_progress<T>(context: &RequestContext<RoleServer>, last_line: &LastLine) -> T {
    let Some(token) = context.meta.get_progress_token() else { return std::future::pending().await };
    let started = Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_EVERY).await;
        let progress = ProgressNotificationParam::new(token.clone(), started.elapsed().as_secs() as f64);
        let _ = context.peer.notify_progress(progress.with_message(last_line.get())).await;
    }
}
