"""Generates the tables of model families from the installed transformers.

`roles.py` makes `families.json`, which says what each module is. The other files make
`architectures.json`, which has the names and dimensions of the tensors for any config.
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch a backbone's
