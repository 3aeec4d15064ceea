CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.alerts (
    id text NOT NULL,
    destination text NOT NULL,
    event jsonb NOT NULL,
    raised_at timestamp with time zone NOT NULL,
    tries integer NOT NULL,
    due_at timestamp with time zone,
    delivered_at timestamp with time zone
);
CREATE TABLE public.api_keys (
    id text NOT NULL,
    digest text NOT NULL,
    label text NOT NULL,
    role text NOT NULL,
    team text,
    created_at timestamp with time zone NOT NULL,
    expires_at timestamp with time zone,
    revoked_at timestamp with time zone
);
CREATE TABLE public.audit_log (
    id integer NOT NULL,
    at timestamp with time zone NOT NULL,
    actor text NOT NULL,
    via text NOT NULL,
    action text NOT NULL,
    subject text NOT NULL,
    details jsonb NOT NULL
);
CREATE SEQUENCE public.audit_log_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.audit_log_id_seq OWNED BY public.audit_log.id;
CREATE TABLE public.background_responses (
    row_id text NOT NULL,
    response_id text NOT NULL,
    team text NOT NULL,
    provider text NOT NULL,
    model text NOT NULL,
    due_at timestamp with time zone NOT NULL
);
CREATE TABLE public.batch_lines (
    batch_id text NOT NULL,
    line_key text NOT NULL,
    in_doubt text NOT NULL
);
CREATE TABLE public.batches (
    id text NOT NULL,
    team text NOT NULL,
    provider text NOT NULL,
    kind text NOT NULL,
    held text NOT NULL,
    description text NOT NULL,
    remote_id text,
    given_file_id text,
    sent_file_id text,
    created_at timestamp with time zone NOT NULL,
    due_at timestamp with time zone
);
CREATE TABLE public.budgets (
    id text NOT NULL,
    team text NOT NULL,
    key_id text NOT NULL,
    feature text NOT NULL,
    provider text NOT NULL,
    model text NOT NULL,
    alias text NOT NULL,
    "user" text NOT NULL,
    run text NOT NULL,
    each text NOT NULL,
    period text NOT NULL,
    unit text NOT NULL,
    hard boolean NOT NULL,
    amount bigint NOT NULL,
    meter_epoch bigint NOT NULL,
    thresholds jsonb
);
CREATE TABLE public.closed_months (
    month text NOT NULL,
    ends_at timestamp with time zone NOT NULL,
    closed_at timestamp with time zone NOT NULL,
    timezone text NOT NULL,
    closed_by text NOT NULL
);
CREATE TABLE public.console_sessions (
    digest text NOT NULL,
    expires_at timestamp with time zone NOT NULL,
    key_id text,
    name text NOT NULL,
    groups jsonb NOT NULL
);
CREATE TABLE public.cost_centres (
    team text NOT NULL,
    since date NOT NULL,
    code text NOT NULL
);
CREATE TABLE public.gateways (
    id text NOT NULL,
    host text NOT NULL,
    journal text NOT NULL,
    timezone text NOT NULL,
    seen_at timestamp with time zone NOT NULL,
    closed_at timestamp with time zone,
    stored_sequence bigint NOT NULL,
    audit jsonb
);
CREATE TABLE public.installation (
    id text NOT NULL,
    version bigint NOT NULL
);
CREATE TABLE public.ledger_rollups (
    span_s integer NOT NULL,
    start_s bigint NOT NULL,
    series text NOT NULL,
    team text NOT NULL,
    key_id text NOT NULL,
    key text NOT NULL,
    feature text NOT NULL,
    provider text NOT NULL,
    model text NOT NULL,
    status text NOT NULL,
    requests bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_write_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    cost_nanos bigint NOT NULL,
    overrun_nanos bigint NOT NULL,
    unpriced_requests bigint NOT NULL,
    estimated_requests bigint NOT NULL,
    cut_short_requests bigint NOT NULL
);
CREATE TABLE public.ledger_rows (
    id text NOT NULL,
    kind text NOT NULL,
    request_id text NOT NULL,
    gateway_id text NOT NULL,
    attempt integer NOT NULL,
    started_at timestamp with time zone NOT NULL,
    recorded_at timestamp with time zone NOT NULL,
    team text NOT NULL,
    key_id text NOT NULL,
    key text NOT NULL,
    feature text NOT NULL,
    provider text NOT NULL,
    model text NOT NULL,
    status text NOT NULL,
    "user" text NOT NULL,
    run text NOT NULL,
    api text NOT NULL,
    requested_model text NOT NULL,
    tags jsonb NOT NULL,
    charges jsonb NOT NULL,
    estimated boolean NOT NULL,
    cut_short boolean NOT NULL,
    input_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_write_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    overrun_nanos bigint NOT NULL,
    sequence bigint NOT NULL,
    cost_nanos bigint,
    max_tokens bigint,
    latency_ms bigint,
    ttft_ms bigint,
    corrects text,
    error text,
    service_tier text,
    provider_request_id text,
    response_id text,
    facts jsonb,
    decision jsonb,
    region text,
    first_price boolean,
    booked_at timestamp with time zone,
    lever text,
    baseline_nanos bigint,
    failed_check text
);
CREATE TABLE public.lever_sums (
    start_s bigint NOT NULL,
    team text NOT NULL,
    feature text NOT NULL,
    lever text NOT NULL,
    calls bigint NOT NULL,
    extra_calls bigint NOT NULL,
    baseline_nanos bigint NOT NULL,
    cost_nanos bigint NOT NULL
);
CREATE TABLE public.lint_findings (
    start_s bigint NOT NULL,
    series text NOT NULL,
    team text NOT NULL,
    feature text NOT NULL,
    model text NOT NULL,
    rule text NOT NULL,
    path text NOT NULL,
    kind text NOT NULL,
    calls bigint NOT NULL,
    tokens_lost bigint NOT NULL,
    lost_nanos bigint NOT NULL,
    unpriced_calls bigint NOT NULL
);
CREATE TABLE public.lint_key (
    secret text NOT NULL
);
CREATE TABLE public.provider_files (
    id text NOT NULL,
    team text NOT NULL,
    provider text NOT NULL,
    purpose text NOT NULL,
    description text NOT NULL,
    batch_id text,
    created_at timestamp with time zone NOT NULL,
    expires_at timestamp with time zone
);
CREATE TABLE public.rate_limits (
    team text NOT NULL,
    key_id text NOT NULL,
    rate text NOT NULL,
    amount bigint NOT NULL
);
CREATE TABLE public.run_outcomes (
    team text NOT NULL,
    run text NOT NULL,
    outcome text NOT NULL,
    posted_at timestamp with time zone NOT NULL
);
CREATE TABLE public.teams (
    name text NOT NULL,
    folded_name text NOT NULL,
    created_at timestamp with time zone NOT NULL
);
ALTER TABLE ONLY public.audit_log ALTER COLUMN id SET DEFAULT nextval('public.audit_log_id_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('0007');
INSERT INTO public.alerts VALUES ('alert_350aec5f40d36770b9173ede342217a8', 'log', '{"data": {"each": null, "kind": "soft", "left": 0, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 100%: 168 tokens spent.", "unit": "tokens", "limit": 10, "scope": {"team": "support"}, "spent": 168, "period": "month", "reopens_at": "2025-02-01T00:00:00Z", "threshold_percent": 100}, "type": "budget.threshold", "timestamp": "2025-01-15T10:00:25Z"}', '2025-01-15 10:00:25.067335+00', 0, NULL, NULL);
INSERT INTO public.alerts VALUES ('alert_3a1b9192a9f22472c068bf4d160eaa40', 'log', '{"data": {"each": null, "kind": "soft", "left": 0, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 80%: 168 tokens spent.", "unit": "tokens", "limit": 10, "scope": {"team": "support"}, "spent": 168, "period": "month", "reopens_at": "2025-02-01T00:00:00Z", "threshold_percent": 80}, "type": "budget.threshold", "timestamp": "2025-01-15T10:00:25Z"}', '2025-01-15 10:00:25.067335+00', 0, NULL, NULL);
INSERT INTO public.alerts VALUES ('alert_4072ec10a36d01c8690d522eff087f45', 'log', '{"data": {"each": null, "kind": "soft", "left": 0, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 50%: 168 tokens spent.", "unit": "tokens", "limit": 10, "scope": {"team": "support"}, "spent": 168, "period": "month", "reopens_at": "2025-02-01T00:00:00Z", "threshold_percent": 50}, "type": "budget.threshold", "timestamp": "2025-01-15T10:00:25Z"}', '2025-01-15 10:00:25.067335+00', 0, NULL, NULL);
INSERT INTO public.alerts VALUES ('alert_8e34588df2a4add646e603b9d747ef56', 'log', '{"data": {"each": null, "kind": "hard", "left": "0", "text": "The hard budget of $0 a day for team ''Société'' is used up, and refuses calls: $0 spent.", "unit": "usd", "limit": "0", "scope": {"team": "Société"}, "spent": "0", "period": "day", "reopens_at": "2025-01-16T00:00:00Z", "threshold_percent": 100}, "type": "budget.threshold", "timestamp": "2025-01-15T10:00:25Z"}', '2025-01-15 10:00:25.067335+00', 0, NULL, NULL);
INSERT INTO public.alerts VALUES ('alert_62f919b9d5c3c9666c2a02a954788df2', 'log', '{"data": {"each": null, "kind": "soft", "left": 0, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 50%: 12 tokens spent.", "unit": "tokens", "limit": 10, "scope": {"team": "support"}, "spent": 12, "period": "month", "reopens_at": "2025-03-01T00:00:00Z", "threshold_percent": 50}, "type": "budget.threshold", "timestamp": "2025-02-15T10:00:05Z"}', '2025-02-15 10:00:05.398622+00', 0, NULL, NULL);
INSERT INTO public.alerts VALUES ('alert_810d00656d61097a0ddd269374dc0145', 'log', '{"data": {"each": null, "kind": "soft", "left": 0, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 100%: 12 tokens spent.", "unit": "tokens", "limit": 10, "scope": {"team": "support"}, "spent": 12, "period": "month", "reopens_at": "2025-03-01T00:00:00Z", "threshold_percent": 100}, "type": "budget.threshold", "timestamp": "2025-02-15T10:00:05Z"}', '2025-02-15 10:00:05.398622+00', 0, NULL, NULL);
INSERT INTO public.alerts VALUES ('alert_9e3dba2e8fcd521e9b28b803a25b8820', 'log', '{"data": {"each": null, "kind": "soft", "left": 0, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 80%: 12 tokens spent.", "unit": "tokens", "limit": 10, "scope": {"team": "support"}, "spent": 12, "period": "month", "reopens_at": "2025-03-01T00:00:00Z", "threshold_percent": 80}, "type": "budget.threshold", "timestamp": "2025-02-15T10:00:05Z"}', '2025-02-15 10:00:05.398622+00', 0, NULL, NULL);
INSERT INTO public.api_keys VALUES ('key_225e20f3e8b0', '64e35909b5313998987120ced578bdcc8f6401a00fa63b66f42ede49637b73d4', 'retired', 'member', 'support', '2025-01-15 10:00:14.95287+00', NULL, '2025-01-15 10:00:16.08462+00');
INSERT INTO public.api_keys VALUES ('key_bc670aba155d', 'fb65ddac8a0b825a7e216a83e679a28390caf0ce92ccb42c5d84047e5f0219e8', 'app', 'member', 'support', '2025-01-15 10:00:17.566858+00', NULL, NULL);
INSERT INTO public.api_keys VALUES ('key_5ca73c6fc6c7', '813769a8f3e63bda20c3d7655068c1c667ef03dfe97ee1824e2a9b491b9e9f01', 'spent', 'member', 'Société', '2025-01-15 10:00:19.026825+00', NULL, NULL);
INSERT INTO public.api_keys VALUES ('key_1280c76ca208', '575ad1873cd20015b15940ca3868ca60053b0fae826f5d8654ae511230a21628', 'admin', 'admin', NULL, '2025-01-15 10:00:20.237568+00', NULL, NULL);
INSERT INTO public.audit_log VALUES (1, '2025-01-15 10:00:02.222449+00', 'operator@old-host', 'cli', 'team.create', 'support', '{}');
INSERT INTO public.audit_log VALUES (2, '2025-01-15 10:00:03.667828+00', 'operator@old-host', 'cli', 'team.create', 'Société', '{}');
INSERT INTO public.audit_log VALUES (3, '2025-01-15 10:00:04.87264+00', 'operator@old-host', 'cli', 'cost_centre.set', 'support', '{"code": "5200", "since": "1970-01-02"}');
INSERT INTO public.audit_log VALUES (4, '2025-01-15 10:00:06.568633+00', 'operator@old-host', 'cli', 'budget.set', 'hard budget of $5 in total for team ''support''', '{}');
INSERT INTO public.audit_log VALUES (5, '2025-01-15 10:00:07.811472+00', 'operator@old-host', 'cli', 'budget.set', 'soft budget of 10 tokens a month for team ''support''', '{}');
INSERT INTO public.audit_log VALUES (6, '2025-01-15 10:00:09.507474+00', 'operator@old-host', 'cli', 'budget.set', 'hard budget of 50 steps in total for each run of team ''support''', '{}');
INSERT INTO public.audit_log VALUES (7, '2025-01-15 10:00:11.361604+00', 'operator@old-host', 'cli', 'budget.set', 'hard budget of $0 a day for team ''Société''', '{}');
INSERT INTO public.audit_log VALUES (8, '2025-01-15 10:00:13.188394+00', 'operator@old-host', 'cli', 'limit.set', 'limit of 1,000 requests a minute for team ''support''', '{}');
INSERT INTO public.audit_log VALUES (9, '2025-01-15 10:00:14.958095+00', 'operator@old-host', 'cli', 'key.create', 'key_225e20f3e8b0', '{"name": "retired", "role": "member", "team": "support"}');
INSERT INTO public.audit_log VALUES (10, '2025-01-15 10:00:16.086847+00', 'operator@old-host', 'cli', 'key.revoke', 'key_225e20f3e8b0', '{"name": "retired", "role": "member", "team": "support"}');
INSERT INTO public.audit_log VALUES (11, '2025-01-15 10:00:17.571442+00', 'operator@old-host', 'cli', 'key.create', 'key_bc670aba155d', '{"name": "app", "role": "member", "team": "support"}');
INSERT INTO public.audit_log VALUES (12, '2025-01-15 10:00:19.03257+00', 'operator@old-host', 'cli', 'key.create', 'key_5ca73c6fc6c7', '{"name": "spent", "role": "member", "team": "Société"}');
INSERT INTO public.audit_log VALUES (13, '2025-01-15 10:00:20.243278+00', 'operator@old-host', 'cli', 'key.create', 'key_1280c76ca208', '{"name": "admin", "role": "admin"}');
INSERT INTO public.audit_log VALUES (14, '2025-02-15 10:00:00.957752+00', 'operator@old-host', 'cli', 'month.close', '2025-01', '{}');
INSERT INTO public.audit_log VALUES (15, '2025-02-15 10:00:02.712741+00', 'operator@old-host', 'cli', 'ledger.reprice', '2025-01-15 to 2025-01-15', '{"rows": 2, "change_usd": "-0.00004"}');
INSERT INTO public.background_responses VALUES ('req_195090d0cf81ecd1b7fe74177bff4-1', 'resp_background', 'support', 'openai', 'm', '2025-02-15 10:00:05.116538+00');
INSERT INTO public.batch_lines VALUES ('req_195090d0c2c262aba9d373cc4f188', '1ba3c523e770f3313cc91ab1', '{"id":"req_195090d0c2c262aba9d373cc4f188_1-1","kind":"usage","corrects":null,"request_id":"req_195090d0c2c262aba9d373cc4f188_1","attempt":1,"started_at":"2025-02-15T10:00:04.919734Z","team":"support","key":"app","key_id":"key_bc670aba155d","user":"","feature":"","run":"","tags":{},"api":"openai-chat","requested_model":"openai/m","provider":"openai","model":"m","status":"interrupted","error":null,"estimated":true,"input_tokens":12,"cache_read_tokens":0,"cache_write_tokens":0,"output_tokens":100,"reasoning_tokens":0,"cost_nanos":506000,"overrun_nanos":0,"charges":[{"model":"m","class":"input","quantity":12,"rate":"0.5","per":1000000,"cost_usd":"0.000006"},{"model":"m","class":"output","quantity":100,"rate":"5","per":1000000,"cost_usd":"0.0005"}],"first_price":null,"service_tier":"batch","region":null,"provider_request_id":null,"response_id":null,"max_tokens":100,"cut_short":false,"latency_ms":null,"ttft_ms":null,"lever":null,"baseline_nanos":null,"failed_check":null,"facts":{"at_s":1739613604,"input_tokens":23,"max_tokens":100},"decision":{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true},"gateway_id":"","sequence":0}
');
INSERT INTO public.batch_lines VALUES ('req_195090d0c2c262aba9d373cc4f188', '78c75aee12eacf55ab4b0120', '{"id":"req_195090d0c2c262aba9d373cc4f188_2-1","kind":"usage","corrects":null,"request_id":"req_195090d0c2c262aba9d373cc4f188_2","attempt":1,"started_at":"2025-02-15T10:00:04.919734Z","team":"support","key":"app","key_id":"key_bc670aba155d","user":"","feature":"","run":"","tags":{},"api":"openai-chat","requested_model":"openai/m","provider":"openai","model":"m","status":"interrupted","error":null,"estimated":true,"input_tokens":12,"cache_read_tokens":0,"cache_write_tokens":0,"output_tokens":100,"reasoning_tokens":0,"cost_nanos":506000,"overrun_nanos":0,"charges":[{"model":"m","class":"input","quantity":12,"rate":"0.5","per":1000000,"cost_usd":"0.000006"},{"model":"m","class":"output","quantity":100,"rate":"5","per":1000000,"cost_usd":"0.0005"}],"first_price":null,"service_tier":"batch","region":null,"provider_request_id":null,"response_id":null,"max_tokens":100,"cut_short":false,"latency_ms":null,"ttft_ms":null,"lever":null,"baseline_nanos":null,"failed_check":null,"facts":{"at_s":1739613605,"input_tokens":23,"max_tokens":100},"decision":{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true},"gateway_id":"","sequence":0}
');
INSERT INTO public.batches VALUES ('req_195090d0c2c262aba9d373cc4f188', 'support', 'openai', 'openai', '[[{"team":"support","key_id":"key_bc670aba155d","feature":"","provider":"openai","model":"m","alias":"openai/m","user":"","run":""},[1012000,224,2]]]', '{"id":"batch_102","object":"batch","completion_window":"24h","endpoint":"/v1/chat/completions","input_file_id":"file-101","status":"in_progress","created_at":1798610828}', 'batch_102', 'file-100', 'file-101', '2025-02-15 10:00:04.919734+00', '2025-02-15 10:00:07.592155+00');
INSERT INTO public.budgets VALUES ('bud_db070e790843cb1a', 'support', '', '', '', '', '', '', '', '', 'total', 'usd', true, 5000000000, 4, 'null');
INSERT INTO public.budgets VALUES ('bud_daa0e5bf9ae0ddaa', 'support', '', '', '', '', '', '', '', '', 'month', 'tokens', false, 10, 5, 'null');
INSERT INTO public.budgets VALUES ('bud_7465dcb4dee8ff22', 'support', '', '', '', '', '', '', '', 'run', 'total', 'steps', true, 50, 6, 'null');
INSERT INTO public.budgets VALUES ('bud_90d634cc8fd4d741', 'Société', '', '', '', '', '', '', '', '', 'day', 'usd', true, 0, 7, 'null');
INSERT INTO public.closed_months VALUES ('2025-01', '2025-02-01 00:00:00+00', '2025-02-15 10:00:00.950688+00', 'UTC', 'operator@old-host');
INSERT INTO public.console_sessions VALUES ('faf5dd2889a126dc2f9d773620fbdfb44ff7a0ac24f48be2fa1a0fe1197b7f13', '2025-01-15 18:00:26.670686+00', 'key_1280c76ca208', 'admin (key_1280c76ca208)', '[]');
INSERT INTO public.cost_centres VALUES ('support', '1970-01-02', '5200');
INSERT INTO public.gateways VALUES ('reprice-1ac27f37d098', 'old-host', 'reprice-1ac27f37d098', '', '2025-02-15 10:00:02.696191+00', '2025-02-15 10:00:02.710249+00', 2, NULL);
INSERT INTO public.gateways VALUES ('gw_67b065a45b95d750', 'old-host', '/srv/tallygate/data/journal/gw_67b065a45b95d750', 'UTC', '2025-02-15 10:00:06.408117+00', NULL, 1, NULL);
INSERT INTO public.installation VALUES ('9c4d19a69c60', 14);
INSERT INTO public.ledger_rollups VALUES (900, 1736935200, '98991d8452d638b7d79bdab1b16911d7', 'Société', 'key_5ca73c6fc6c7', 'spent', '', 'openai', 'm', 'refused', 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (900, 1736935200, '9d5743d2dfad789a0e13411efc4fae11', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'm', 'ok', 2, 110, 0, 0, 22, 0, 330000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (900, 1736935200, 'b35dde35e27629d990b943b41d068fc5', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'rejected', 'error', 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (900, 1736935200, '0b24efe7a6288c23c489b4b487e06947', 'support', 'key_bc670aba155d', 'app', 'faq', 'openai', 'm', 'cached', 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (900, 1736935200, '7525b364d0879924b550a0caa36bf091', 'support', 'key_bc670aba155d', 'app', 'faq', 'openai', 'm', 'ok', 1, 10, 0, 0, 2, 0, 30000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (86400, 1736899200, '98991d8452d638b7d79bdab1b16911d7', 'Société', 'key_5ca73c6fc6c7', 'spent', '', 'openai', 'm', 'refused', 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (86400, 1736899200, '9d5743d2dfad789a0e13411efc4fae11', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'm', 'ok', 2, 110, 0, 0, 22, 0, 330000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (86400, 1736899200, 'b35dde35e27629d990b943b41d068fc5', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'rejected', 'error', 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (86400, 1736899200, '0b24efe7a6288c23c489b4b487e06947', 'support', 'key_bc670aba155d', 'app', 'faq', 'openai', 'm', 'cached', 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (86400, 1736899200, '7525b364d0879924b550a0caa36bf091', 'support', 'key_bc670aba155d', 'app', 'faq', 'openai', 'm', 'ok', 1, 10, 0, 0, 2, 0, 30000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (1, 1736935200, '9e005780ec13304571f00d566da83b54', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', 0, 0, 0, 0, 0, 0, 40000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (1, 1738368000, '9e005780ec13304571f00d566da83b54', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', 0, 0, 0, 0, 0, 0, -40000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (900, 1736935200, '9e005780ec13304571f00d566da83b54', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', 2, 20, 0, 0, 4, 0, 80000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (86400, 1736899200, '9e005780ec13304571f00d566da83b54', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', 2, 20, 0, 0, 4, 0, 80000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (900, 1739613600, '9d5743d2dfad789a0e13411efc4fae11', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'm', 'ok', 1, 10, 0, 0, 2, 0, 30000, 0, 0, 0, 0);
INSERT INTO public.ledger_rollups VALUES (86400, 1739577600, '9d5743d2dfad789a0e13411efc4fae11', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'm', 'ok', 1, 10, 0, 0, 2, 0, 30000, 0, 0, 0, 0);
INSERT INTO public.ledger_rows VALUES ('req_19469682a237909cfc8bf7425868a-1', 'usage', 'req_19469682a237909cfc8bf7425868a', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.796827+00', '2025-01-15 10:00:26.364651+00', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'm', 'ok', 'ada', 'run-1', 'openai-chat', 'openai/m', '{"env": "prod"}', '[{"per": 1000000, "rate": "1", "class": "input", "model": "m", "cost_usd": "0.00001", "quantity": 10}, {"per": 1000000, "rate": "10", "class": "output", "model": "m", "cost_usd": "0.00002", "quantity": 2}]', false, false, 10, 0, 0, 2, 0, 0, 1, 30000, 4096, 5, 4, NULL, NULL, NULL, 'chatcmpl-1', NULL, '{"at_s": 1736935221, "stream": true, "budget_used": 0.0, "input_tokens": 26}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a31b5a80ff59748a6c541-1', 'usage', 'req_19469682a31b5a80ff59748a6c541', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.811458+00', '2025-01-15 10:00:26.364651+00', 'Société', 'key_5ca73c6fc6c7', 'spent', '', 'openai', 'm', 'refused', '', '', 'openai-chat', 'openai/m', '{}', '[]', false, false, 0, 0, 0, 0, 0, 0, 2, 0, NULL, NULL, NULL, NULL, 'budget_exceeded', NULL, NULL, NULL, '{"at_s": 1736935221, "input_tokens": 19}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a3460ed89ee915980ae5b-1', 'usage', 'req_19469682a3460ed89ee915980ae5b', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.813417+00', '2025-01-15 10:00:26.364651+00', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'rejected', 'error', '', '', 'openai-chat', 'openai/rejected', '{}', '[]', false, false, 0, 0, 0, 0, 0, 0, 3, 0, 4096, 1, NULL, NULL, 'provider_http_404', NULL, NULL, NULL, '{"at_s": 1736935221, "budget_used": 1.2, "input_tokens": 20}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a38707a626d4617768125-1', 'usage', 'req_19469682a38707a626d4617768125', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.817481+00', '2025-01-15 10:00:26.364651+00', 'support', 'key_bc670aba155d', 'app', 'faq', 'openai', 'm', 'ok', '', '', 'openai-chat', 'openai/m', '{}', '[{"per": 1000000, "rate": "1", "class": "input", "model": "m", "cost_usd": "0.00001", "quantity": 10}, {"per": 1000000, "rate": "10", "class": "output", "model": "m", "cost_usd": "0.00002", "quantity": 2}]', false, false, 10, 0, 0, 2, 0, 0, 4, 30000, 4096, 2, NULL, NULL, NULL, NULL, 'chatcmpl-1', NULL, '{"at_s": 1736935221, "budget_used": 1.2, "input_tokens": 19}', '{"by": {"batch": "batches", "cache": "remember-faq"}, "batch": true, "cache": {"ttl_s": 3600.0}, "rules": ["remember-faq", "batches"], "version": "c5a174dfae31"}', '', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a3d75bb081a20a0e0ee7f-1', 'usage', 'req_19469682a3d75bb081a20a0e0ee7f', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.821738+00', '2025-01-15 10:00:26.364651+00', 'support', 'key_bc670aba155d', 'app', 'faq', 'openai', 'm', 'cached', '', '', 'openai-chat', 'openai/m', '{}', '[]', false, false, 0, 0, 0, 0, 0, 0, 5, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '{"at_s": 1736935221, "input_tokens": 19}', '{"by": {"batch": "batches", "cache": "remember-faq"}, "batch": true, "cache": {"ttl_s": 3600.0}, "rules": ["remember-faq", "batches"], "version": "c5a174dfae31"}', NULL, NULL, NULL, 'cache', 30000, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a3e1d9e00f84020efee93-1', 'usage', 'req_19469682a3e1d9e00f84020efee93', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.824237+00', '2025-01-15 10:00:26.364651+00', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', '', '', 'anthropic-messages', 'anthropic/claude-sonnet-4-5', '{}', '[{"per": 1000000, "rate": "3", "class": "input", "model": "claude-sonnet-4-5", "cost_usd": "0.00003", "quantity": 10}, {"per": 1000000, "rate": "15", "class": "output", "model": "claude-sonnet-4-5", "cost_usd": "0.00003", "quantity": 2}]', false, false, 10, 0, 0, 2, 0, 0, 6, 60000, 100, 3, NULL, NULL, NULL, NULL, 'msg_1', NULL, '{"at_s": 1736935221, "max_tokens": 100, "budget_used": 2.4, "input_tokens": 2754}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a45bd50adf7f3d4f64bce-1', 'usage', 'req_19469682a45bd50adf7f3d4f64bce', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.829933+00', '2025-01-15 10:00:26.364651+00', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', '', '', 'anthropic-messages', 'anthropic/claude-sonnet-4-5', '{}', '[{"per": 1000000, "rate": "3", "class": "input", "model": "claude-sonnet-4-5", "cost_usd": "0.00003", "quantity": 10}, {"per": 1000000, "rate": "15", "class": "output", "model": "claude-sonnet-4-5", "cost_usd": "0.00003", "quantity": 2}]', false, false, 10, 0, 0, 2, 0, 0, 7, 60000, 100, 1, NULL, NULL, NULL, NULL, 'msg_1', NULL, '{"at_s": 1736935221, "max_tokens": 100, "budget_used": 3.6, "input_tokens": 2754}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a49cc551c6f74772185b7-1', 'usage', 'req_19469682a49cc551c6f74772185b7', 'gw_67878735f5560f0f', 1, '2025-01-15 10:00:21.833707+00', '2025-01-15 10:00:26.364651+00', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'm', 'ok', '', '', 'openai-responses', 'openai/m', '{}', '[{"per": 1000000, "rate": "1", "class": "input", "model": "m", "cost_usd": "0.0001", "quantity": 100}, {"per": 1000000, "rate": "10", "class": "output", "model": "m", "cost_usd": "0.0002", "quantity": 20}]', false, false, 100, 0, 0, 20, 0, 0, 8, 300000, 4096, 2, NULL, NULL, NULL, NULL, 'resp_stored', 'resp_stored', '{"at_s": 1736935221, "budget_used": 4.8, "input_tokens": 10}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a3e1d9e00f84020efee93-1-repriced-1', 'adjustment', 'req_19469682a3e1d9e00f84020efee93', 'reprice-1ac27f37d098', 1, '2025-01-15 10:00:21.824237+00', '2025-02-15 10:00:02.700298+00', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', '', '', 'anthropic-messages', 'anthropic/claude-sonnet-4-5', '{}', '[{"per": 1000000, "rate": "3", "class": "input", "model": "claude-sonnet-4-5", "cost_usd": "-0.00003", "quantity": -10}, {"per": 1000000, "rate": "15", "class": "output", "model": "claude-sonnet-4-5", "cost_usd": "-0.00003", "quantity": -2}, {"per": 1000000, "rate": "2", "class": "input", "model": "claude-sonnet-4-5", "cost_usd": "0.00002", "quantity": 10}, {"per": 1000000, "rate": "10", "class": "output", "model": "claude-sonnet-4-5", "cost_usd": "0.00002", "quantity": 2}]', false, false, 0, 0, 0, 0, 0, 0, 1, -20000, 100, NULL, NULL, 'req_19469682a3e1d9e00f84020efee93-1', NULL, NULL, 'msg_1', NULL, '{"at_s": 1736935221, "max_tokens": 100, "budget_used": 2.4, "input_tokens": 2754}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', false, '2025-02-01 00:00:00+00', NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_19469682a45bd50adf7f3d4f64bce-1-repriced-1', 'adjustment', 'req_19469682a45bd50adf7f3d4f64bce', 'reprice-1ac27f37d098', 1, '2025-01-15 10:00:21.829933+00', '2025-02-15 10:00:02.700298+00', 'support', 'key_bc670aba155d', 'app', '', 'anthropic', 'claude-sonnet-4-5', 'ok', '', '', 'anthropic-messages', 'anthropic/claude-sonnet-4-5', '{}', '[{"per": 1000000, "rate": "3", "class": "input", "model": "claude-sonnet-4-5", "cost_usd": "-0.00003", "quantity": -10}, {"per": 1000000, "rate": "15", "class": "output", "model": "claude-sonnet-4-5", "cost_usd": "-0.00003", "quantity": -2}, {"per": 1000000, "rate": "2", "class": "input", "model": "claude-sonnet-4-5", "cost_usd": "0.00002", "quantity": 10}, {"per": 1000000, "rate": "10", "class": "output", "model": "claude-sonnet-4-5", "cost_usd": "0.00002", "quantity": 2}]', false, false, 0, 0, 0, 0, 0, 0, 2, -20000, 100, NULL, NULL, 'req_19469682a45bd50adf7f3d4f64bce-1', NULL, NULL, 'msg_1', NULL, '{"at_s": 1736935221, "max_tokens": 100, "budget_used": 3.6, "input_tokens": 2754}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', false, '2025-02-01 00:00:00+00', NULL, NULL, NULL);
INSERT INTO public.ledger_rows VALUES ('req_195090d0d03a3319908a7bfb5bb10-1', 'usage', 'req_195090d0d03a3319908a7bfb5bb10', 'gw_67b065a45b95d750', 1, '2025-02-15 10:00:05.124568+00', '2025-02-15 10:00:05.267388+00', 'support', 'key_bc670aba155d', 'app', '', 'openai', 'm', 'ok', '', '', 'openai-chat', 'openai/m', '{}', '[{"per": 1000000, "rate": "1", "class": "input", "model": "m", "cost_usd": "0.00001", "quantity": 10}, {"per": 1000000, "rate": "10", "class": "output", "model": "m", "cost_usd": "0.00002", "quantity": 2}]', false, false, 10, 0, 0, 2, 0, 0, 1, 30000, 4096, 2, NULL, NULL, NULL, NULL, 'chatcmpl-1', NULL, '{"at_s": 1739613605, "budget_used": 0.000088, "input_tokens": 19}', '{"by": {"batch": "batches"}, "batch": true, "rules": ["batches"], "version": "c5a174dfae31"}', '', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.lever_sums VALUES (1736935200, 'support', 'faq', 'cache', 1, 0, 30000, 0);
INSERT INTO public.lint_findings VALUES (1736935200, 'cade601509360bdfe35257bc031a47f9', 'support', '', 'anthropic/claude-sonnet-4-5', 'below-minimum', 'system[0]', 'marker', 2, 0, 0, 0);
INSERT INTO public.lint_key VALUES ('b51fe0f37a35497066cddee66c6298b1cb6d23a4d811c0614202d956087429a9');
INSERT INTO public.provider_files VALUES ('file-100', 'support', 'openai', 'batch', '{"id":"file-100","object":"file","bytes":339,"created_at":1798610827,"filename":"lines.jsonl","purpose":"batch","status":"processed"}', NULL, '2025-02-15 10:00:04.871848+00', NULL);
INSERT INTO public.provider_files VALUES ('file-101', '', 'openai', 'batch', '{"id":"file-101","object":"file","bytes":302,"created_at":1798610828,"filename":"req_195090d0c2c262aba9d373cc4f188.jsonl","purpose":"batch","status":"processed"}', NULL, '2025-02-15 10:00:05.078998+00', NULL);
INSERT INTO public.rate_limits VALUES ('support', '', 'requests', 1000);
INSERT INTO public.run_outcomes VALUES ('support', 'run-1', 'resolved', '2025-01-15 10:00:21.804874+00');
INSERT INTO public.teams VALUES ('support', 'support', '2025-01-15 10:00:02.212726+00');
INSERT INTO public.teams VALUES ('Société', 'société', '2025-01-15 10:00:03.65885+00');
SELECT pg_catalog.setval('public.audit_log_id_seq', 15, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.alerts
    ADD CONSTRAINT alerts_pkey PRIMARY KEY (id, destination);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_digest UNIQUE (digest);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.audit_log
    ADD CONSTRAINT audit_log_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.background_responses
    ADD CONSTRAINT background_responses_pkey PRIMARY KEY (row_id);
ALTER TABLE ONLY public.batch_lines
    ADD CONSTRAINT batch_lines_pkey PRIMARY KEY (batch_id, line_key);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.budgets
    ADD CONSTRAINT budgets_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.closed_months
    ADD CONSTRAINT closed_months_pkey PRIMARY KEY (month);
ALTER TABLE ONLY public.console_sessions
    ADD CONSTRAINT console_sessions_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.cost_centres
    ADD CONSTRAINT cost_centres_pkey PRIMARY KEY (team, since);
ALTER TABLE ONLY public.gateways
    ADD CONSTRAINT gateways_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.ledger_rollups
    ADD CONSTRAINT ledger_rollups_pkey PRIMARY KEY (span_s, start_s, series);
ALTER TABLE ONLY public.ledger_rows
    ADD CONSTRAINT ledger_rows_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.lever_sums
    ADD CONSTRAINT lever_sums_pkey PRIMARY KEY (start_s, team, feature, lever);
ALTER TABLE ONLY public.lint_findings
    ADD CONSTRAINT lint_findings_pkey PRIMARY KEY (start_s, series);
ALTER TABLE ONLY public.provider_files
    ADD CONSTRAINT provider_files_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.rate_limits
    ADD CONSTRAINT rate_limits_pkey PRIMARY KEY (team, key_id, rate);
ALTER TABLE ONLY public.run_outcomes
    ADD CONSTRAINT run_outcomes_pkey PRIMARY KEY (team, run);
ALTER TABLE ONLY public.teams
    ADD CONSTRAINT teams_folded_name UNIQUE (folded_name);
ALTER TABLE ONLY public.teams
    ADD CONSTRAINT teams_pkey PRIMARY KEY (name);
CREATE INDEX alerts_by_due ON public.alerts USING btree (due_at);
CREATE INDEX background_responses_by_id ON public.background_responses USING btree (response_id);
CREATE INDEX batches_by_due ON public.batches USING btree (due_at);
CREATE INDEX batches_by_remote_id ON public.batches USING btree (remote_id);
CREATE INDEX batches_by_team ON public.batches USING btree (team, created_at);
CREATE INDEX ledger_rows_by_booking ON public.ledger_rows USING btree (booked_at, started_at, id) WHERE (booked_at IS NOT NULL);
CREATE INDEX ledger_rows_by_gateway ON public.ledger_rows USING btree (gateway_id, sequence);
CREATE INDEX ledger_rows_by_response ON public.ledger_rows USING btree (response_id) WHERE (response_id IS NOT NULL);
CREATE INDEX ledger_rows_by_run ON public.ledger_rows USING btree (run, started_at);
CREATE INDEX ledger_rows_by_team ON public.ledger_rows USING btree (team, started_at);
CREATE INDEX ledger_rows_by_time ON public.ledger_rows USING btree (started_at, id);
CREATE INDEX ledger_rows_by_user ON public.ledger_rows USING btree ("user", started_at);
CREATE INDEX provider_files_by_team ON public.provider_files USING btree (team, created_at);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_team FOREIGN KEY (team) REFERENCES public.teams(name);
