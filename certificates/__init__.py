"""The certificate format and its checker, which import no solver, encoder or compiled kernel."""
