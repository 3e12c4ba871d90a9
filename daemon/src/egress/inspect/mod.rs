//! What a request's body asks for, where a rule needs to know.
