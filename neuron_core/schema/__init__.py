"""JSON Schema: validation, `$ref` traversal, pydantic models as schemas, and the shorthand of TOML files."""
