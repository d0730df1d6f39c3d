"""ArchetypeTrader: archetype discovery, selection and refinement."""
