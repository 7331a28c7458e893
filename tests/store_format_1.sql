-- A store of format 1, with made-up candidates. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE candidates (
            id TEXT PRIMARY KEY,
            run TEXT NOT NULL REFERENCES runs (id),
            number INTEGER NOT NULL,
            created TEXT NOT NULL,
            parent TEXT REFERENCES candidates (id),
            operator TEXT NOT NULL,
            note TEXT NOT NULL,
            source TEXT NOT NULL,
            verdict TEXT NOT NULL,
            result TEXT NOT NULL,
            tool_versions TEXT NOT NULL,
            UNIQUE (run, number)
        );
INSERT INTO "candidates" VALUES('af6d1633','20261225-045722-66a5',0,'2026-12-25T04:57:22.057166+00:00',NULL,'seed','','A = 1
','correct','{"verdict": "correct", "reason": "", "target": "cpu", "evidence": "measured", "time_ms": 1.0, "baseline_ms": 2.0, "roofline_ms": 0.5, "speedup": 2.0, "roofline_fraction": 0.5, "kernel_share": 1.0, "checked_shapes": [], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": []}','{"jax": "0.10.2"}');
INSERT INTO "candidates" VALUES('0a226910','20261225-045722-66a5',1,'2026-12-25T04:57:22.059201+00:00','af6d1633','step','A 1 → 2','A = 2
','wrong','{"verdict": "wrong", "reason": "differs", "target": "cpu", "evidence": "measured", "time_ms": null, "baseline_ms": null, "roofline_ms": null, "speedup": null, "roofline_fraction": null, "kernel_share": null, "checked_shapes": [], "full_shape_checked": false, "flops_source": null, "vmem_bytes": null, "notes": []}','{"jax": "0.10.2"}');
CREATE TABLE migrated_files (
            run TEXT NOT NULL REFERENCES runs (id),
            path TEXT NOT NULL,
            original TEXT NOT NULL,
            migrated TEXT NOT NULL,
            diff TEXT NOT NULL,
            PRIMARY KEY (run, path)
        );
CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            kind TEXT NOT NULL,
            created TEXT NOT NULL,
            subject TEXT NOT NULL,
            target TEXT,
            settings TEXT NOT NULL,
            result TEXT
        );
INSERT INTO "runs" VALUES('20261225-045722-66a5','evolve','2026-12-25T04:57:22.054819+00:00','matmul','cpu','{"workload": {"name": "matmul", "source": "", "shape": {"m": 8, "k": 8, "n": 8}, "dtype": null, "seed_source": "A = 1\n"}, "seed_source": "A = 1\n", "seed": 0, "timeout": 120.0, "evaluations": 2, "seconds": null}',NULL);
COMMIT;
PRAGMA user_version = 1;
