"""What Fabric adds to Spark and Delta Lake: names, addresses, `notebookutils`, a few statements."""
