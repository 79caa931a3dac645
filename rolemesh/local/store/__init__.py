"""The embedded store is a Valkey server that Rolemesh starts itself, so that users need no Redis of their own."""
