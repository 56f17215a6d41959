"""Microsoft Fabric: its REST API, notebook deployment, and FabricSparkResource."""
