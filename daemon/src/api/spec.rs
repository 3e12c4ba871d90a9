//! Completes the OpenAPI description that the routes generate with what all of them share.

use blastwall_protocol::rest::{OutputEvent, Problem, SocketControl};
use utoipa::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Header, Ref, Response, ResponseBuilder};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Blastwall",
        description = "Run unvetted code in microVMs that reach only what you allow."
    ),
    components(schemas(Problem, OutputEvent, SocketControl))
)]
struct Root;

/// Raw bytes, in a request or an answer.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[expect(dead_code, reason = "only described")] Vec<u8>);

/// The routes on which an error can come.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    All,
    Guarded,
    /// Those that talk to a guest.
    Sandbox,
}

/// Each error's status, with its name among the components and its meaning.
const ERRORS: [(u16, Reach, &str, &str); 14] = [
    (400, Reach::All, "BadRequest", "The request is malformed or incomplete"),
    (401, Reach::Guarded, "Unauthorized", "There is no valid key"),
    (403, Reach::Guarded, "Forbidden", "The key, a policy or the guest does not allow it"),
    (404, Reach::Guarded, "NotFound", "Something that it names does not exist for this tenant"),
    (408, Reach::Guarded, "RequestTimeout", "The body came too slowly"),
    (409, Reach::Guarded, "Conflict", "It does not fit the present state"),
    (413, Reach::Guarded, "ContentTooLarge", "It is past a limit on size, or the disk is full"),
    (414, Reach::All, "UriTooLong", "The URL is too long"),
    (422, Reach::Guarded, "Invalid", "A field or a parameter is wrong"),
    (429, Reach::Guarded, "TooMany", "A quota, a rate or a count is used up"),
    (431, Reach::All, "HeadersTooLarge", "The headers are too many or too large"),
    (500, Reach::All, "Internal", "The daemon failed"),
    (502, Reach::Sandbox, "BadGateway", "The guest gave no proper answer"),
    (503, Reach::All, "Unavailable", "The host is full, draining, starting or stopping"),
];

pub fn complete(
    mut guarded: utoipa::openapi::OpenApi,
    open: utoipa::openapi::OpenApi,
) -> utoipa::openapi::OpenApi {
    for (_, operation) in operations(&mut guarded) {
        operation.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);
    }
    let mut spec = Root::openapi().merge_from(guarded).merge_from(open);
    for (path, operation) in operations(&mut spec) {
        let is_guarded = operation.security.is_some();
        let responses = &mut operation.responses.responses;
        if path.contains("/ports/") {
            let any = ResponseBuilder::new().content("*/*", Content::default());
            let any = any.description("Whatever the guest's server answers, or the daemon's error");
            *responses = [("default".into(), any.build().into())].into();
            continue;
        }
        for (status, reach, name, _) in ERRORS {
            let can_come = match reach {
                Reach::All => true,
                Reach::Guarded => is_guarded,
                Reach::Sandbox => path.starts_with("/v1/sandboxes"),
            };
            if can_come {
                responses.insert(status.to_string(), Ref::from_response_name(name).into());
            }
        }
    }
    let components = spec.components.get_or_insert_default();
    components.add_security_scheme("key", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    for (status, _, name, meaning) in ERRORS {
        components.responses.insert(name.into(), error(status, meaning).into());
    }
    spec
}

fn error(status: u16, meaning: &str) -> Response {
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let response =
        ResponseBuilder::new().description(meaning).content("application/problem+json", problem);
    match status {
        401 => response.header("WWW-Authenticate", Header::default()),
        429 | 503 => response.header("Retry-After", Header::default()),
        _ => response,
    }
    .build()
}

fn operations(spec: &mut utoipa::openapi::OpenApi) -> impl Iterator<Item = (&str, &mut Operation)> {
    spec.paths.paths.iter_mut().flat_map(|(path, item)| {
        let all = [&mut item.get, &mut item.put, &mut item.post, &mut item.patch, &mut item.delete];
        all.into_iter().flatten().map(move |operation| (path.as_str(), operation))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_reference_resolves_and_no_two_operations_share_an_id() {
        let mut spec = crate::api::openapi();
        let json = serde_json::to_value(&spec).unwrap();
        for rest in json.to_string().split(r##""$ref":"#"##).skip(1) {
            let pointer = rest.split('"').next().unwrap();
            assert!(json.pointer(pointer).is_some(), "{pointer} is not defined");
        }
        let mut seen = std::collections::HashSet::new();
        for (path, operation) in super::operations(&mut spec) {
            assert!(seen.insert(operation.operation_id.clone()), "an id on {path} is taken");
        }
    }

    /// `UPDATE_OPENAPI=1 cargo test` writes the file anew.
    #[test]
    fn the_published_description_is_the_generated_one() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/openapi.json");
        let generated = crate::api::openapi().to_pretty_json().unwrap() + "\n";
        if std::env::var_os("UPDATE_OPENAPI").is_some() {
            std::fs::write(path, &generated).unwrap();
        }
        let published = std::fs::read_to_string(path).unwrap();
        assert!(
            published == generated,
            "docs/openapi.json is stale: run the tests with UPDATE_OPENAPI=1"
        );
    }
}
