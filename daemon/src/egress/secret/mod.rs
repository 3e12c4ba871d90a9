//! Puts secrets in the place of their placeholders, and takes them out of what comes back.
