"""The HTTP interface: routes, authentication, uploads and middleware."""
