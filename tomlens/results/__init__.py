"""What all results share: base classes, the record, statistics and files. No torch is needed."""
