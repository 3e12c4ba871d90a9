//! The work that one submission may cause. It is counted, not timed, so an answer does not depend
//! on the host's load.

use super::Doubt;

/// A step is about the work of tokenizing one byte.
const STEPS: usize = 4_000_000;

#[derive(Debug, PartialEq)]
pub struct Budget(usize);

impl Default for Budget {
    fn default() -> Self {
        Self(STEPS)
    }
}

impl Budget {
    /// Once this has failed, it always does.
    pub fn spend(&mut self, steps: usize) -> Result<(), Doubt> {
        self.0 = self.0.saturating_sub(steps);
        if self.0 == 0 {
            return Err("it is too large or too intricate".into());
        }
        Ok(())
    }
}
