"""Small Gymnasium envs for the examples. They import no torch, so a worker that steps them starts quickly."""
