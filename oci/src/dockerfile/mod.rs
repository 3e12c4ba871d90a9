//! Reads a Dockerfile into the steps of a build.
