//! Judges the commands that are submitted through the API.
