"""The expression language of Fabric's Data Pipelines, such as `@concat(item().name, '.csv')`."""
