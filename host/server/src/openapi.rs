//! The description of our own API, generated from its routes and types.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::Response;
use handler_host::Outcome;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder, response};
use utoipa::{IntoResponses, OpenApi, PartialSchema, ToSchema};

use crate::{api, reply, runs};

#[derive(OpenApi)]
#[openapi(
    info(title = "handler", description = "Runs script handlers, each call in a fresh sandbox."),
    paths(
        api::run,
        api::list_handlers,
        api::run_handler,
        runs::routes::submit_run,
        runs::routes::list_runs,
        runs::routes::show_run,
        runs::routes::cancel_run,
        api::check,
        crate::client::upgrade::connect,
        crate::reload::reload,
        api::metrics,
        api::live,
        describe,
    ),
    components(schemas(Outcome)),
    security(("token" = [])),
)]
struct Description;

/// This description.
#[utoipa::path(get, path = "/openapi.json", responses((status = 200, description = "OpenAPI 3.1.", body = Object)))]
pub(crate) async fn describe() -> Response {
    let mut description = Description::openapi().merge_from(crate::sessions::Description::openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", bearer);
    reply::json(StatusCode::OK, &description)
}

/// The responses of a route that runs a call.
pub(crate) struct Outcomes;

impl IntoResponses for Outcomes {
    fn responses() -> BTreeMap<String, RefOr<response::Response>> {
        let statuses = [
            ("200", "The call ran, and `ok` says how it ended. As events: `stdout` and `stderr`, then `outcome`."),
            ("400", "`invalid_request`."),
            ("401", "The token is missing or wrong."),
            ("403", "`denied`: the request is wider than the server's policy."),
            ("408", "The body arrived too slowly."),
            ("413", "The body, source, input or files are past a limit."),
            ("429", "`overloaded`: the queue is full, or the host is short of room. `started` says if any code ran."),
            ("500", "`internal`."),
            ("503", "`unavailable`: a prerequisite is missing, or the server is stopping."),
        ];
        let responses = statuses.map(|(status, description)| {
            let outcome = Content::new(Some(Ref::from_schema_name(Outcome::name())));
            let mut response = ResponseBuilder::new().description(description).content("application/json", outcome);
            if status == "200" {
                response = response.content("text/event-stream", Content::new(Some(String::schema())));
            }
            (status.to_owned(), response.build().into())
        });
        responses.into()
    }
}
