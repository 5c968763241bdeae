"""What exists only so that older programs and runs keep working. See also legacy_variants.py."""
