"""The intermediate representation: types, symbolic sizes and graphs of pure values."""
