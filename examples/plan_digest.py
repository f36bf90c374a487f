"""A plan is data: equal plans have one digest, in any process and after any round trip."""

from logit_loom.core import Sampling

plan = Sampling(temperature=0.8, top_k=40, seed=7)
print(plan.to_json(), end="")
print("after a round trip:", Sampling.from_json(plan.to_json()).digest)
print("with another seed: ", Sampling(temperature=0.8, top_k=40, seed=8).digest)
