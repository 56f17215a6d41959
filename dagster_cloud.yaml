locations:
  - location_name: fabric_assets
    code_source:
      module_name: fabric_assets.definitions
