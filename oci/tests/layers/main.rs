//! From registries, archives and layers to EROFS images.
