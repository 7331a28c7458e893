"""The verdicts and baselines that the run store keeps, so that a later job need not work them out again."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.judge.checks.options import CheckOptions
from maxagent.judge.protocol.result import CheckResult
from maxagent.judge.protocol.task import Platform
from maxagent.judge.scoring import Baseline
from maxagent.judge.versions import judge_fingerprint
from maxagent.kernels.workload import Workload
from maxagent.runs import Store

_BASELINE = "baseline"


@dataclass(frozen=True)
class VerdictCache:
    """The cached results for one workload on one target. Without a `store_folder`, it keeps nothing."""

    store_folder: Path | None
    workload: Workload
    platform: Platform
    method: str  # The target's name, and how it judges.

    def find_verdict(self, digest: str, options: CheckOptions) -> CheckResult | None:
        """The earlier verdict on the programs that have this digest."""
        fields = self._find([digest, dataclasses.asdict(options)])
        return None if fields is None else dataclasses.replace(CheckResult.from_json(fields), cached=True)

    def keep_verdict(self, digest: str, options: CheckOptions, result: CheckResult) -> None:
        self._keep([digest, dataclasses.asdict(options)], result.to_json())

    def find_baseline(self) -> Baseline | None:
        fields = self._find(_BASELINE)
        return None if fields is None else Baseline(**fields)

    def keep_baseline(self, baseline: Baseline) -> None:
        self._keep(_BASELINE, dataclasses.asdict(baseline))

    def _find(self, subject: object) -> dict[str, Any] | None:
        if self.store_folder is None:
            return None
        with Store(self.store_folder) as store:
            return store.cached_verdict(self._key(subject))

    def _keep(self, subject: object, fields: Mapping[str, Any]) -> None:
        if self.store_folder is not None:
            with Store(self.store_folder) as store:
                store.cache_verdict(self._key(subject), fields)

    def _key(self, subject: object) -> str:
        """A hash of all that a result depends on. The workload's name and its seed kernel are no part of that."""
        parts = {
            "subject": subject,
            "workload": [self.workload.source, self.workload.shape, self.workload.dtype, self.workload.grad],
            "method": self.method,
            "platform": self.platform.model_dump(mode="json"),
            "judge": judge_fingerprint(),
        }
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
