"""What a user has found in a program, kept from one run to the next: names, declared types and patches."""
