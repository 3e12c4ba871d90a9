use blastwall_protocol::rest::Act;
use serde_json::json;

use super::{API, Court, mutation, policy, push, query};
use crate::egress::policy::BodyNeed;

#[test]
fn each_graphql_field_is_judged_and_the_strictest_stands() {
    let rule = |graphql| json!({"host": API, "paths": ["/q"], "graphql": graphql});
    let court = Court::new(json!({
        "allow": [
            rule(json!({"operations": ["query"]})),
            rule(json!({"operations": ["mutation"], "fields": ["comment*"]})),
        ],
        "ask": [rule(json!({"operations": ["mutation"], "fields": ["*Delete"]}))],
        "deny": [rule(json!({"fields": ["tokens"]}))],
    }));
    for (acts, expected) in [
        (vec![query("volumes"), mutation("commentAdd")], "allow"),
        (vec![mutation("CommentAdd")], "unlisted"),
        (vec![query("volumes"), mutation("commentdelete")], "ask"),
        (vec![mutation("volumeDelete"), mutation("volumeAdd")], "unlisted"),
        (vec![query("tokens"), mutation("volumeAdd")], "denied"),
        (vec![query("volumes"), Act::Unknown], "unlisted"),
    ] {
        assert_eq!(court.request("POST /q", &acts), expected, "{acts:?}");
    }
}

#[test]
fn a_graphql_allow_rule_allows_nothing_else() {
    let court = Court::new(json!({"allow": [{"host": API, "graphql": {"operations": ["query"]}}]}));
    for line in
        ["POST /graphql", "GET /api/graphql?query={a}", "POST /graphql/v2", "POST /v1/graphql/"]
    {
        assert_eq!(court.request(line, &[query("a")]), "allow", "{line}");
        assert_eq!(court.request(line, &[]), "unlisted", "{line}");
    }
    for line in ["DELETE /graphql", "POST /v1/volumes/wipe", "POST /volumes/graphql", "POST /"] {
        assert_eq!(court.request(line, &[query("a")]), "unlisted", "{line}");
    }
}

#[test]
fn a_graphql_deny_rule_holds_beside_a_plain_allow_under_any_method_and_spelling() {
    let mutations = json!({"operations": ["mutation"]});
    for paths in [json!(["/graphql"]), json!(null)] {
        let court = Court::new(json!({
            "allow": [{"host": API, "paths": ["/**"]}],
            "deny": [{"host": API, "methods": ["POST"], "paths": paths, "graphql": mutations}],
        }));
        for line in ["POST /graphql", "GET /graphql", "PUT /GraphQL/", "post /%2Fgraphql.json;a"] {
            assert_eq!(court.request(line, &[mutation("a")]), "denied", "{line}");
            assert_eq!(court.request(line, &[query("a")]), "allow", "{line}");
            assert_eq!(court.request(line, &[]), "malformed", "{line}");
        }
        assert_eq!(court.need("POST /v1/volumes"), BodyNeed::None);
    }
}

#[test]
fn a_graphql_deny_rule_without_paths_covers_any_post_whose_path_no_rule_names() {
    let court = Court::new(json!({
        "allow": [API, {"host": API, "methods": ["POST"], "paths": ["/v1/comments"]}],
        "ask": [{"host": API, "paths": ["/v1/volumes"]}],
        "deny": [{"host": API, "graphql": {"operations": ["mutation"]}}],
    }));
    for line in ["POST /", "POST /query", "GET /any?a=b&%71uery=mutation%7Ba%7D"] {
        assert_eq!(court.request(line, &[mutation("a")]), "denied", "{line}");
        assert_eq!(court.request(line, &[]), "malformed", "{line}");
    }
    for line in ["POST /v1/comments", "GET /search?query=a", "GET /repos/graphql/a", "DELETE /a"] {
        assert_eq!(
            (court.need(line), court.request(line, &[])),
            (BodyNeed::None, "allow"),
            "{line}"
        );
    }
    assert_eq!(court.request("POST /v1/volumes", &[]), "ask");
}

#[test]
fn a_body_is_read_only_where_it_can_change_the_decision() {
    let graphql = json!({"host": API, "paths": ["/graphql"], "graphql": {}});
    let git = json!({"host": API, "git_push": {}});
    for json in [
        json!({"allow": [API, graphql, git]}),
        json!({"ask": [graphql, git], "deny": [{"host": API}]}),
    ] {
        let court = Court::new(json);
        let needs = ["POST /graphql", "POST /a/git-receive-pack"].map(|line| court.need(line));
        assert_eq!(needs, [BodyNeed::None; 2]);
    }
}

#[test]
fn a_git_push_allow_rule_allows_clone_fetch_and_its_branches_in_its_repositories() {
    for pattern in ["/org/app.git/**", "/org/app.git", "/org/app", "/org/app/", "/org/*"] {
        let branches = json!({"branches": ["agent/*", "refs/tags/v*"]});
        let court =
            Court::new(json!({"allow": [{"host": API, "paths": [pattern], "git_push": branches}]}));
        let line = "POST /org/app.git/git-receive-pack";
        for (line, acts, expected) in [
            ("GET /org/app.git/info/refs?service=git-upload-pack", vec![], "allow"),
            ("GET /org/app/info/refs?service=git-receive-pack", vec![], "allow"),
            ("POST /org/app.git/git-upload-pack", vec![], "allow"),
            (line, vec![], "allow"),
            (line, vec![push("refs/heads/agent/a/b"), push("refs/tags/v1")], "allow"),
            (line, vec![push("refs/heads/agent/a"), push("refs/heads/main")], "unlisted"),
            (line, vec![push("refs/tags/agent/a")], "unlisted"),
            (line, vec![push("refs/heads/Agent/a")], "unlisted"),
            ("POST /other/app.git/git-receive-pack", vec![push("refs/heads/agent/a")], "unlisted"),
            ("POST /org/app.git/git-upload-pack?service=git-receive-pack", vec![], "unlisted"),
            ("PUT /org/app.git/refs/heads/main", vec![], "unlisted"),
            ("GET /org/app.git/settings", vec![], "unlisted"),
        ] {
            assert_eq!(court.request(line, &acts), expected, "{pattern}: {line} {acts:?}");
        }
    }
}

#[test]
fn a_git_push_deny_rule_holds_under_any_method_and_spelling() {
    for pattern in ["/org/app.git/**", "/org/app", "/org/*.git", "/org/app.git/git-receive-pack"] {
        let rule = json!({"host": API, "paths": [pattern], "git_push": {"branches": ["main"]}});
        let court = Court::new(json!({"allow": [API], "deny": [rule]}));
        for line in [
            "POST /org/app.git/git-receive-pack",
            "POST /org/app/git-receive-pack/?a=b",
            "PUT /Org/App.GIT%2Fgit-receive-pack;a",
        ] {
            for reference in ["refs/heads/main", "refs/heads/MAIN", "HEAD"] {
                assert_eq!(court.request(line, &[push(reference)]), "denied", "{pattern}: {line}");
            }
            assert_eq!(court.request(line, &[push("refs/heads/next")]), "allow");
        }
        assert_eq!(court.need("POST /org/app.git/git-upload-pack"), BodyNeed::None);
        assert_eq!(court.need("POST /other/app.git/git-receive-pack"), BodyNeed::None);
    }
}

#[test]
fn a_git_push_ask_rule_holds_the_preparation_only_where_nothing_allows_it() {
    let rule = json!({"host": API, "git_push": {"branches": ["main"]}});
    for (allow, preparation) in [(json!([API]), "allow"), (json!([]), "ask")] {
        let court = Court::new(json!({"allow": allow, "ask": [rule]}));
        assert_eq!(court.request("GET /a/info/refs?service=git-receive-pack", &[]), preparation);
        assert_eq!(court.request("POST /a/git-receive-pack", &[push("refs/heads/main")]), "ask");
    }
}

#[test]
fn a_request_cannot_pass_a_graphql_rule_as_a_push() {
    let rule = json!({"host": API, "paths": ["/graphql/**"], "graphql": {}});
    let court = Court::of(&[
        policy(json!({"allow": [API], "deny": [rule]})),
        policy(json!({"allow": [{"host": API, "git_push": {}}]})),
    ]);
    for acts in [vec![], vec![push("refs/heads/a")]] {
        assert_eq!(court.request("POST /graphql/git-receive-pack", &acts), "malformed");
    }
}
