//! Blastwall's tools for the Model Context Protocol.
