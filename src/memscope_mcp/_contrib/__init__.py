"""The bundled plugins. They use only what any plugin may."""
