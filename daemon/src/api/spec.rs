//! Completes the OpenAPI description that the routes generate with what all of them share.

use blastwall_protocol::rest::{OutputEvent, Problem, SocketControl};
use utoipa::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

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

pub fn complete(
    mut guarded: utoipa::openapi::OpenApi,
    mut open: utoipa::openapi::OpenApi,
) -> utoipa::openapi::OpenApi {
    for operation in operations(&mut guarded) {
        operation.security = Some(vec![SecurityRequirement::new("key", [""; 0])]);
    }
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem = ResponseBuilder::new()
        .description("An error")
        .content("application/problem+json", problem)
        .build();
    for operation in operations(&mut guarded).chain(operations(&mut open)) {
        operation.responses.responses.insert("default".into(), problem.clone().into());
    }
    let mut spec = Root::openapi().merge_from(guarded).merge_from(open);
    let key = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    spec.components.get_or_insert_default().add_security_scheme("key", key);
    spec
}

fn operations(spec: &mut utoipa::openapi::OpenApi) -> impl Iterator<Item = &mut Operation> {
    let paths = spec.paths.paths.values_mut();
    paths
        .flat_map(|path| {
            [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete]
        })
        .flatten()
}

#[cfg(test)]
mod tests {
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
