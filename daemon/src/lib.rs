//! The Blastwall daemon.
