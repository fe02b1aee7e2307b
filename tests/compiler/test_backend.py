"""The backend's options, its report, and the caches."""

import pytest
import torch
from torch._inductor.custom_graph_pass import CustomGraphPass

import uncann
from tests.compiler.running import compiled, executed
from tests.support import OPS
from uncann.compiler import explain, fusion, spellings

X, _, GAMMA = OPS[3].arguments((4, 64))


def chain(x, gamma, axis=-1):
    return uncann.mx_quantize(uncann.rms_norm(x, gamma).y, axis=axis)


def test_the_report_is_whole_however_often_it_is_asked():
    compiled(chain)(X, GAMMA)
    for _ in range(2):
        assert str(explain(chain, X, GAMMA)) == "fused     norm + quantise at mx_quantize"
    report = explain(chain, X, GAMMA, axis=0)
    assert not report.fired and report.declined[0].reason == "the blocks run along axis 0, not the last"
    assert str(explain(uncann.mx_quantize, X)) == "No rule matched, or came close."


def test_a_changed_rule_never_meets_a_stale_graph(monkeypatch):
    before = torch._inductor.config.get_config_copy()
    assert executed(compiled(chain), X, GAMMA)[1] == {"rms_norm_mx_quant": 1}
    assert executed(compiled(chain, backend="inductor"), X, GAMMA)[1] == {"rms_norm": 1, "mx_quantize": 1}
    monkeypatch.setattr(fusion, "EXACT", fusion.EXACT[1:])
    assert executed(compiled(chain), X, GAMMA)[1] == {"rms_norm": 1, "mx_quantize": 1}
    assert torch._inductor.config.get_config_copy() == before


class Counting(CustomGraphPass):
    def __init__(self, identity):
        self.identity, self.graphs = identity, []

    def __call__(self, graph):
        self.graphs.append(str(graph))

    def uuid(self):
        return self.identity


def test_the_key_covers_sources_settings_and_other_passes(monkeypatch):
    keys = [fusion.FusionPass(fusion.EXACT, [Counting(name)]).uuid() for name in "ab"]
    for owner, name, value in [(fusion, "_sources", str), (spellings, "SETTINGS", [int])]:
        monkeypatch.setattr(owner, name, value)
        keys.append(fusion.FusionPass(fusion.EXACT, [Counting("a")]).uuid())
    assert len(set(keys)) == 4 and fusion.FusionPass(fusion.EXACT, [print]).uuid() is None


def test_a_users_own_pass_runs_first():
    own = Counting(None)
    assert executed(compiled(chain, options={"post_grad_custom_pre_pass": own}), X, GAMMA)[1] == {
        "rms_norm_mx_quant": 1
    }
    assert "uncann.mx_quantize" in own.graphs[0]


@pytest.mark.parametrize(
    ("options", "words"), [({"exact": "no"}, r"options\['exact'\] must"), ({"exakt": 1}, "'exakt'")]
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(Exception, match=words):
        compiled(chain, options=options)(X, GAMMA)
