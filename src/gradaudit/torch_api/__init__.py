"""Every private part of torch that gradaudit uses, and every patch that it applies."""
