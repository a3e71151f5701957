"""The conversation that every scripted model has."""

PRIMES = "primes = [n for n in range(2, 50) if all(n % d for d in range(2, n))]"
# Two turns, each of code to run and then words. The second needs the first's variable.
STEPS = [{"code": PRIMES}, "Found them.", {"code": "sum(prime)"}, {"code": "sum(primes)"}, "Done."]


def check(tool_outputs):
    """What the model was shown for its three calls."""
    _, error, total = tool_outputs
    assert "NameError: name 'prime' is not defined" in error
    assert "328" in total
