"""Files and Delta tables, in a folder or in OneLake."""
