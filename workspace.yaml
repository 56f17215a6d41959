load_from:
  - python_module:
      module_name: fabric_assets.definitions
      location_name: fabric_assets
