"""An actor and a critic for any environment, built from its specs."""

from objectives.networks.actor import make_actor
from objectives.networks.critic import make_critic

__all__ = ["make_actor", "make_critic"]
