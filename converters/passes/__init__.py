"""From a catalogue and a spec to a proven plan. Nothing here reads or writes tensor data."""
