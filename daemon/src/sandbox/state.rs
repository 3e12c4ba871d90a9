//! What each request does in each state, as a pure function.

use blastwall_protocol::rest::State;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// Anything that needs the guest running.
    Resume,
    Pause,
    /// A change to the record alone.
    Update,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// Show this state while the work is done.
    Begin(State),
    AlreadyDone,
    /// Another change is under way. The owner takes one request at a time, so it never sees this.
    Wait,
    Refuse,
}

pub fn decide(state: State, request: Request) -> Verdict {
    use State::*;
    match (state, request) {
        (Ended | Unknown, Request::End) => Verdict::AlreadyDone,
        (Ended | Unknown, _) => Verdict::Refuse,
        (_, Request::End) => Verdict::Begin(Ended),
        (Starting | Pausing | Resuming, _) => Verdict::Wait,
        (Running, Request::Resume) | (Paused, Request::Pause) => Verdict::AlreadyDone,
        (Running, Request::Pause) => Verdict::Begin(Pausing),
        (Paused, Request::Resume) => Verdict::Begin(Resuming),
        (Running | Paused, Request::Update) => Verdict::Begin(state),
    }
}

/// Where a change leaves the sandbox. One that failed, or was cut by a crash, changed nothing.
pub fn settle(state: State, succeeded: bool) -> State {
    use State::*;
    match (state, succeeded) {
        (Pausing, true) | (Resuming, false) => Paused,
        (Pausing, false) | (Resuming, true) | (Starting, true) => Running,
        (Starting, false) => Ended,
        (Running | Paused | Ended | Unknown, _) => state,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Against a model that knows only whether the sandbox has ended and has a machine.
        #[test]
        fn any_order_of_requests_and_failures_keeps_the_invariants(
            steps in prop::collection::vec((
                prop_oneof![4 => Just(Request::Resume), 4 => Just(Request::Pause),
                            2 => Just(Request::Update), 1 => Just(Request::End)],
                any::<bool>(),
            ), 0..60),
        ) {
            let (mut state, mut has_machine, mut ended) = (State::Running, true, false);
            for (request, succeeds) in steps {
                match decide(state, request) {
                    Verdict::Begin(during) => {
                        prop_assert!(!ended, "an ended sandbox changed");
                        if during != state && during != State::Ended {
                            prop_assert_eq!(decide(during, Request::Pause), Verdict::Wait);
                            prop_assert_eq!(decide(during, Request::End), Verdict::Begin(State::Ended));
                        }
                        match request {
                            Request::Pause | Request::Resume => {
                                prop_assert_eq!(has_machine, request == Request::Pause);
                                has_machine ^= succeeds;
                            }
                            Request::End => (has_machine, ended) = (false, true),
                            Request::Update => {}
                        }
                        state = settle(during, succeeds);
                    }
                    Verdict::AlreadyDone => prop_assert!(match request {
                        Request::Resume => has_machine,
                        Request::Pause => !has_machine && !ended,
                        Request::End => ended,
                        Request::Update => false,
                    }, "{:?} was ignored in {:?}", request, state),
                    Verdict::Refuse => prop_assert!(ended),
                    Verdict::Wait => prop_assert!(false, "left in {:?}", state),
                }
                let expected = match (ended, has_machine) {
                    (true, _) => State::Ended,
                    (_, true) => State::Running,
                    (_, false) => State::Paused,
                };
                prop_assert_eq!(state, expected);
            }
        }
    }
}
