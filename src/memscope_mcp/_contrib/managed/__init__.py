"""What the plugins for Mono and IL2CPP share: reading accessors, and showing classes and objects as types."""
