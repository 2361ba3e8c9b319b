"""Hard limits on the data. Each is far beyond real use, and guards against hostile files."""

MAX_NESTING = 32  # lists and structs, one inside the other
MAX_COLUMNS = 100_000  # loaded at once, counting each field of a struct
MAX_ROW_BYTES = 2**31 - 1  # once decoded; it is also Parquet's limit for one string
