"""The folder that ``gradaudit run`` puts on PYTHONPATH. It must hold no other module."""
