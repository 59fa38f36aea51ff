from importlib import import_module

hash_rows = import_module("pcir.sites.fit").hash_rows
