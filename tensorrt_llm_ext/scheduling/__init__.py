"""Which requests run next."""
