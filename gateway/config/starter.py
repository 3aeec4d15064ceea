"""The config file that `tallygate init` writes."""

import os
from importlib.resources import files

from gateway.config.endpoints import vendors_with_keys
from gateway.config.vendors import VENDORS


def starter_config() -> str:
    """Returns the starter file, listing the vendors already served so that nothing changes."""
    lines = [
        f'  {name}: {{api_key: "${{{VENDORS[name].key_variable}}}"}}\n'
        for name in vendors_with_keys(os.environ)
    ]
    template = files(__package__).joinpath("starter.yaml").read_text()
    return template.replace("providers:\n", "".join(["providers:\n", *lines]), 1)
