//! Who may approve. A ceiling's `ask` would hold nothing if those below it could answer: only an
//! operator answers the tenant's, and a key's is answered by a key that is not bound to it.

use blastwall_protocol::rest::{Action, Subject};

use crate::sandbox::handle::Sandbox;
use crate::sandbox::policy::{Ceiling, judge};
use crate::sandbox::{Caller, Error, Result, Scope};

pub async fn need(caller: &Caller, sandbox: &Sandbox, subject: &Subject) -> Result<()> {
    let stack = sandbox.policy.borrow().clone();
    if let Some(ceiling) = stack.tenant.as_ref().filter(|_| !caller.has(Scope::Operator))
        && asks(sandbox, ceiling, subject).await?
    {
        let problem = "the tenant's policy asks about this, so only an operator can approve it";
        return Err(Error::OutsideCeiling(problem.into()));
    }
    for ceiling in &stack.keys {
        if caller.ceilings.contains(&ceiling.policy) && asks(sandbox, ceiling, subject).await? {
            let problem = "this key's own policy asks about this, so another key must approve it";
            return Err(Error::OutsideCeiling(problem.into()));
        }
    }
    Ok(())
}

async fn asks(sandbox: &Sandbox, ceiling: &Ceiling, subject: &Subject) -> Result<bool> {
    let compiled = &ceiling.compiled;
    Ok(match subject {
        Subject::Connection { host, port } => compiled.layer.holds_connections(host, *port),
        Subject::Request(request) => compiled.layer.may_hold_requests(&request.host, request.port),
        Subject::Command { command, argv, env, .. } => {
            judge(&sandbox.account, vec![compiled.commands.clone()], command, argv, env)
                .await?
                .action
                == Action::Ask
        }
        // What is proposed goes below the ceilings.
        Subject::Policy { .. } => false,
        Subject::Unknown => true,
    })
}
