from ccwf.job.orders import make_order
from ccwf.trust.certificates import Signer


def test_an_orders_settings_are_the_params_and_the_arguments_that_are_not_at_their_defaults(job):
    job.write(f"""
        params: {{lr: 1e-3, notes: {"x" * 500}}}
        workflows: [{{use: swarm, name: first, num_rounds: 3, start_round: 0}}]
    """)
    settings = make_order(job.load(), "", {}, ("a", "b"), Signer("admin", "lead")).settings
    assert settings == {"params.lr": "0.001", "params.notes": "x" * 197 + "...", "first.num_rounds": "3"}
