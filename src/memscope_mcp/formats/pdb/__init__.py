"""The symbols, lines, inlined calls and types in a PDB, each read no further than an answer needs.

purepdb takes the file apart into streams and records. It knows no types. Its own `lines` and `inline_sites` decode the
whole file, and give an inlined function neither its lines, its caller nor its class, so those parts are ours. The
layouts are in Microsoft's cvinfo.h.
"""

STRIPPED = "it has no types, like most public PDBs and those that /PDBSTRIPPED makes"
