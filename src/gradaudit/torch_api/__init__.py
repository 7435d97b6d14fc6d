"""Every private part of torch that gradaudit uses, and every patch that it applies."""

from gradaudit.torch_api.self_check import require_private_names

# Before any module of this package imports one of them, and fails with a bare ImportError.
require_private_names()
