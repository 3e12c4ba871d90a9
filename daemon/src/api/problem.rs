//! Every error as `application/problem+json`. The service's errors are mapped here and only here.

use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use blastwall_protocol::guest::FailureKind;
use blastwall_protocol::rest;

use crate::sandbox::Error;

const AGAIN: &str = "try again; the daemon's log has the cause";

#[derive(Debug)]
pub struct Problem(pub Box<rest::Problem>);

pub type Result<T, E = Problem> = std::result::Result<T, E>;

impl Problem {
    pub fn new(status: StatusCode, code: &str, detail: impl Into<String>) -> Self {
        let title = status.canonical_reason().unwrap_or_default().into();
        Self(Box::new(rest::Problem {
            status: status.as_u16(),
            code: code.into(),
            title,
            detail: detail.into(),
            hint: None,
            field: None,
        }))
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "invalid_request", detail)
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        use StatusCode as S;
        let text = |hint: &str| Some(hint.to_owned());
        let (status, code, hint) = match &error {
            Error::Invalid(_) => (S::UNPROCESSABLE_ENTITY, "invalid_request", None),
            Error::Policy(error) => (S::UNPROCESSABLE_ENTITY, "invalid_policy", error.hint()),
            Error::ScopeMissing(_) | Error::SecretNotGranted(_) => (
                S::FORBIDDEN,
                "scope_missing",
                text(
                    "`blastwall key create` makes a key with the scopes and secrets that you name",
                ),
            ),
            Error::KeyRevoked | Error::KeyExpired => (S::UNAUTHORIZED, "unauthorized", None),
            Error::KeyLimited => (S::FORBIDDEN, "key_limited", None),
            Error::Wider(_) => (S::FORBIDDEN, "key_too_wide", None),
            Error::OutsideCeiling(_) => (S::FORBIDDEN, "outside_ceiling", None),
            Error::BelongsToWork(_) => {
                (S::CONFLICT, "sandbox_owned", text("it can still be inspected and destroyed"))
            }
            Error::TenantNotFound(_) => (
                S::NOT_FOUND,
                "tenant_not_found",
                text("`blastwall tenant ls` shows the ones that do"),
            ),
            Error::TenantExists(_) => (S::CONFLICT, "tenant_exists", None),
            Error::TenantSuspended => {
                (S::FORBIDDEN, "tenant_suspended", text("only the operator can resume it"))
            }
            Error::TenantDeleting => {
                (S::CONFLICT, "tenant_deleting", text("deleting it again finishes that"))
            }
            Error::TenantInUse(_) => {
                (S::CONFLICT, "tenant_in_use", text("`force` (or `--force`) destroys them too"))
            }
            Error::DefaultTenant => (S::CONFLICT, "tenant_built_in", None),
            Error::Quota(_) | Error::QuotaInUse(_) => (
                S::TOO_MANY_REQUESTS,
                "quota_exceeded",
                text(
                    "`blastwall tenant inspect` shows the quota and its use; `wait_seconds` queues for sandboxes, vCPUs and memory",
                ),
            ),
            Error::RateLimited(_) => (S::TOO_MANY_REQUESTS, "rate_limited", None),
            Error::KeyNotFound(_) => {
                (S::NOT_FOUND, "key_not_found", text("`blastwall key ls` shows the ones that do"))
            }
            Error::SecretNotFound(_) => (
                S::NOT_FOUND,
                "secret_not_found",
                text("`blastwall secret ls` shows the ones that do"),
            ),
            Error::SecretExists(_) => (
                S::CONFLICT,
                "secret_exists",
                text("a PATCH, or `blastwall secret rotate`, changes it"),
            ),
            Error::PolicyNotFound(_) => (
                S::NOT_FOUND,
                "policy_not_found",
                text("`blastwall policy ls` shows the ones that do"),
            ),
            Error::PolicyExists(_) => (S::CONFLICT, "policy_exists", text("a PUT replaces it")),
            Error::PolicyBuiltIn(_) => {
                (S::CONFLICT, "policy_built_in", text("store your own under another name"))
            }
            Error::ApprovalNotFound(_) => (
                S::NOT_FOUND,
                "approval_not_found",
                text("`blastwall approval ls` shows the ones that do"),
            ),
            Error::ApprovalClosed(_) => (S::CONFLICT, "approval_closed", None),
            Error::ProposalRefused(_) => (S::UNPROCESSABLE_ENTITY, "proposal_refused", None),
            Error::CommandDenied(_) => (S::FORBIDDEN, "command_denied", None),
            Error::CommandNotApproved(_) => (S::FORBIDDEN, "command_not_approved", None),
            Error::TemplateNotFound { known, .. } => {
                (S::NOT_FOUND, "template_not_found", Some(format!("these exist: {known}")))
            }
            Error::TemplateFailed(_) => (S::CONFLICT, "template_failed", None),
            Error::UploadNotFound(_) => (S::NOT_FOUND, "upload_not_found", text("upload it again")),
            Error::TooLarge(_) => (S::PAYLOAD_TOO_LARGE, "too_large", None),
            Error::TooMany(_) => (S::TOO_MANY_REQUESTS, "too_many", None),
            Error::Draining => (S::SERVICE_UNAVAILABLE, "draining", None),
            Error::SandboxNotFound(_) => (
                S::NOT_FOUND,
                "sandbox_not_found",
                text("`blastwall ls --all` shows the ones that do"),
            ),
            Error::ProcessNotFound(_) => (S::NOT_FOUND, "process_not_found", None),
            Error::Ended(ended) => (S::CONFLICT, "sandbox_ended", ended.detail.clone()),
            Error::SnapshotNotFound(_) => (
                S::NOT_FOUND,
                "snapshot_not_found",
                text("`blastwall snapshot ls` shows the ones that do"),
            ),
            Error::SnapshotNameTaken(_) => (
                S::CONFLICT,
                "snapshot_name_taken",
                text("choose another name, or delete that snapshot"),
            ),
            Error::SnapshotProtected => (
                S::CONFLICT,
                "snapshot_protected",
                text("first set `protected` to false, or run `blastwall snapshot unprotect`"),
            ),
            Error::PreviewNotFound => (S::NOT_FOUND, "preview_not_found", None),
            Error::Paused => (S::CONFLICT, "sandbox_paused", None),
            Error::Detained(_) => (
                S::CONFLICT,
                "sandbox_paused",
                text("`blastwall receipt` shows what it did, and `blastwall resume` lets it go on"),
            ),
            Error::ProcessExited => (S::CONFLICT, "process_exited", None),
            Error::StdinClosed => (
                S::CONFLICT,
                "stdin_closed",
                text("a process takes input only if it was started with `open_stdin` or `pty`"),
            ),
            Error::TooManyProcesses => (
                S::TOO_MANY_REQUESTS,
                "too_many_processes",
                text("wait for one to exit, or signal it"),
            ),
            Error::TooManyStreams => (S::TOO_MANY_REQUESTS, "too_many_streams", None),
            Error::IdempotencyConflict => (
                S::UNPROCESSABLE_ENTITY,
                "idempotency_key_reused",
                text("use a new key for each new request"),
            ),
            Error::HostFull(_) => (
                S::SERVICE_UNAVAILABLE,
                "host_full",
                text("try again, raise `wait_seconds`, or destroy a sandbox"),
            ),
            Error::HostDiskFull(_) => (
                S::SERVICE_UNAVAILABLE,
                "host_disk_full",
                text("nothing was changed; free some space in the state directory, and try again"),
            ),
            Error::ShuttingDown => (S::SERVICE_UNAVAILABLE, "shutting_down", None),
            Error::NoDatabase => (S::SERVICE_UNAVAILABLE, "database_unavailable", text(AGAIN)),
            Error::NoStorage => (S::SERVICE_UNAVAILABLE, "storage_unavailable", text(AGAIN)),
            Error::NoNode => (
                S::SERVICE_UNAVAILABLE,
                "node_unavailable",
                text("try again: the node comes back, or its lease runs out"),
            ),
            Error::Moved => {
                (S::SERVICE_UNAVAILABLE, "moved", text("try again, and the request follows it"))
            }
            Error::Damaged(damage) if matches!(damage.part, "memory" | "state") => (
                S::CONFLICT,
                "snapshot_damaged",
                text("its files are whole: `boot` (or `--boot`) starts it from its disk"),
            ),
            Error::Damaged(_) => (
                S::CONFLICT,
                "snapshot_damaged",
                text("restore that file, in data/blobs of the state directory, from a backup"),
            ),
            Error::Guest(failure) => {
                let (status, code) = guest_failure(failure.kind);
                (status, code, None)
            }
            Error::Interrupted => {
                (S::CONFLICT, "interrupted", text("the request is safe to send again"))
            }
            Error::GuestMisbehaved => (S::BAD_GATEWAY, "guest_misbehaved", None),
            Error::BodyCut => (S::BAD_REQUEST, "body_incomplete", None),
            Error::Internal(_) => (
                S::INTERNAL_SERVER_ERROR,
                "internal",
                text("the daemon's log has this under the X-Request-Id"),
            ),
        };
        if matches!(error, Error::Internal(_) | Error::HostDiskFull(_) | Error::Damaged(_)) {
            tracing::error!(error = error.to_string(), "a request failed");
        }
        let mut problem = Self::new(status, code, error.to_string());
        problem.0.hint = hint;
        if let Error::Policy(error) = &error {
            problem.0.field = Some(error.field().into());
        }
        problem
    }
}

fn guest_failure(kind: FailureKind) -> (StatusCode, &'static str) {
    use StatusCode as S;
    match kind {
        FailureKind::NotFound => (S::NOT_FOUND, "file_not_found"),
        FailureKind::PermissionDenied => (S::FORBIDDEN, "permission_denied"),
        FailureKind::AlreadyExists => (S::CONFLICT, "already_exists"),
        FailureKind::IsDirectory => (S::CONFLICT, "is_a_directory"),
        FailureKind::NotDirectory => (S::CONFLICT, "not_a_directory"),
        FailureKind::NotEmpty => (S::CONFLICT, "directory_not_empty"),
        FailureKind::NoSpace => (S::PAYLOAD_TOO_LARGE, "sandbox_disk_full"),
        FailureKind::UnknownUser => (S::UNPROCESSABLE_ENTITY, "unknown_user"),
        FailureKind::InvalidInput => (S::UNPROCESSABLE_ENTITY, "invalid_request"),
        FailureKind::Closed => (S::CONFLICT, "process_exited"),
        FailureKind::ConnectionRefused => (S::BAD_GATEWAY, "port_not_open"),
        FailureKind::Unsupported => (S::CONFLICT, "agent_too_old"),
        FailureKind::Other => (S::CONFLICT, "guest_refused"),
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status =
            StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, axum::Json(&self.0)).into_response();
        // For the audit log.
        response.extensions_mut().insert(*self.0);
        let mut set =
            |name, value| response.headers_mut().insert(name, HeaderValue::from_static(value));
        set(header::CONTENT_TYPE, "application/problem+json");
        match status {
            StatusCode::UNAUTHORIZED => set(header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                set(header::RETRY_AFTER, "2")
            }
            _ => None,
        };
        response
    }
}

pub async fn no_route() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "route_not_found", "there is no such route")
        .hint("/openapi.json lists the routes")
}

pub async fn wrong_method(method: Method) -> Problem {
    Problem::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        format!("this route does not take {method}"),
    )
}
