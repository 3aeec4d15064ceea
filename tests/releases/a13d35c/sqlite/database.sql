BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0007');
CREATE TABLE alerts (
	id TEXT NOT NULL, 
	destination TEXT NOT NULL, 
	event JSON NOT NULL, 
	raised_at DATETIME NOT NULL, 
	tries INTEGER NOT NULL, 
	due_at DATETIME, 
	delivered_at DATETIME, 
	CONSTRAINT alerts_pkey PRIMARY KEY (id, destination)
);
INSERT INTO "alerts" VALUES('alert_350aec5f40d36770b9173ede342217a8','log','{"type": "budget.threshold", "timestamp": "2025-01-15T10:00:32Z", "data": {"threshold_percent": 100, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 100%: 168 tokens spent.", "scope": {"team": "support"}, "each": null, "period": "month", "unit": "tokens", "kind": "soft", "limit": 10, "spent": 168, "left": 0, "reopens_at": "2025-02-01T00:00:00Z"}}','2025-01-15 10:00:32.653495',0,NULL,NULL);
INSERT INTO "alerts" VALUES('alert_3a1b9192a9f22472c068bf4d160eaa40','log','{"type": "budget.threshold", "timestamp": "2025-01-15T10:00:32Z", "data": {"threshold_percent": 80, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 80%: 168 tokens spent.", "scope": {"team": "support"}, "each": null, "period": "month", "unit": "tokens", "kind": "soft", "limit": 10, "spent": 168, "left": 0, "reopens_at": "2025-02-01T00:00:00Z"}}','2025-01-15 10:00:32.653495',0,NULL,NULL);
INSERT INTO "alerts" VALUES('alert_4072ec10a36d01c8690d522eff087f45','log','{"type": "budget.threshold", "timestamp": "2025-01-15T10:00:32Z", "data": {"threshold_percent": 50, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 50%: 168 tokens spent.", "scope": {"team": "support"}, "each": null, "period": "month", "unit": "tokens", "kind": "soft", "limit": 10, "spent": 168, "left": 0, "reopens_at": "2025-02-01T00:00:00Z"}}','2025-01-15 10:00:32.653495',0,NULL,NULL);
INSERT INTO "alerts" VALUES('alert_8e34588df2a4add646e603b9d747ef56','log','{"type": "budget.threshold", "timestamp": "2025-01-15T10:00:32Z", "data": {"threshold_percent": 100, "text": "The hard budget of $0 a day for team ''Soci\u00e9t\u00e9'' is used up, and refuses calls: $0 spent.", "scope": {"team": "Soci\u00e9t\u00e9"}, "each": null, "period": "day", "unit": "usd", "kind": "hard", "limit": "0", "spent": "0", "left": "0", "reopens_at": "2025-01-16T00:00:00Z"}}','2025-01-15 10:00:32.653495',0,NULL,NULL);
INSERT INTO "alerts" VALUES('alert_62f919b9d5c3c9666c2a02a954788df2','log','{"type": "budget.threshold", "timestamp": "2025-02-15T10:00:05Z", "data": {"threshold_percent": 50, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 50%: 12 tokens spent.", "scope": {"team": "support"}, "each": null, "period": "month", "unit": "tokens", "kind": "soft", "limit": 10, "spent": 12, "left": 0, "reopens_at": "2025-03-01T00:00:00Z"}}','2025-02-15 10:00:05.299685',0,NULL,NULL);
INSERT INTO "alerts" VALUES('alert_810d00656d61097a0ddd269374dc0145','log','{"type": "budget.threshold", "timestamp": "2025-02-15T10:00:05Z", "data": {"threshold_percent": 100, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 100%: 12 tokens spent.", "scope": {"team": "support"}, "each": null, "period": "month", "unit": "tokens", "kind": "soft", "limit": 10, "spent": 12, "left": 0, "reopens_at": "2025-03-01T00:00:00Z"}}','2025-02-15 10:00:05.299685',0,NULL,NULL);
INSERT INTO "alerts" VALUES('alert_9e3dba2e8fcd521e9b28b803a25b8820','log','{"type": "budget.threshold", "timestamp": "2025-02-15T10:00:05Z", "data": {"threshold_percent": 80, "text": "The soft budget of 10 tokens a month for team ''support'' has reached 80%: 12 tokens spent.", "scope": {"team": "support"}, "each": null, "period": "month", "unit": "tokens", "kind": "soft", "limit": 10, "spent": 12, "left": 0, "reopens_at": "2025-03-01T00:00:00Z"}}','2025-02-15 10:00:05.299685',0,NULL,NULL);
CREATE TABLE api_keys (
	id TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	label TEXT NOT NULL, 
	role TEXT NOT NULL, 
	team TEXT, 
	created_at DATETIME NOT NULL, 
	expires_at DATETIME, 
	revoked_at DATETIME, 
	CONSTRAINT api_keys_pkey PRIMARY KEY (id), 
	CONSTRAINT api_keys_digest UNIQUE (digest), 
	CONSTRAINT api_keys_team FOREIGN KEY(team) REFERENCES teams (name)
);
INSERT INTO "api_keys" VALUES('key_29e91eb1a041','efc0cb7e49bdedf8a6c67e16b77a7a072cfe02a6e7eabdff54ad56dd323ec1dd','retired','member','support','2025-01-15 10:00:24.046348',NULL,'2025-01-15 10:00:25.703498');
INSERT INTO "api_keys" VALUES('key_e80eff90a8b5','97840bc3c6f5ed2e4d9de5cfed4fd9972417f8ede86ad7a45226e4539841dd0c','app','member','support','2025-01-15 10:00:27.173211',NULL,NULL);
INSERT INTO "api_keys" VALUES('key_d67b95a91387','dc0d2e2f95b87d2f9daa094f64f8c2cd596ddd2cd89a7c9be2d7c5fb229de480','spent','member','Société','2025-01-15 10:00:28.652390',NULL,NULL);
INSERT INTO "api_keys" VALUES('key_5342dbcda9ec','6f6f4ff261461359af3dd9c55cd37440aa84782eb78b9c896759e0703771ae3e','admin','admin',NULL,'2025-01-15 10:00:30.233491',NULL,NULL);
CREATE TABLE audit_log (
	id INTEGER NOT NULL, 
	at DATETIME NOT NULL, 
	actor TEXT NOT NULL, 
	via TEXT NOT NULL, 
	action TEXT NOT NULL, 
	subject TEXT NOT NULL, 
	details JSON NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "audit_log" VALUES(1,'2025-01-15 10:00:05.464801','operator@old-host','cli','team.create','support','{}');
INSERT INTO "audit_log" VALUES(2,'2025-01-15 10:00:07.653208','operator@old-host','cli','team.create','Société','{}');
INSERT INTO "audit_log" VALUES(3,'2025-01-15 10:00:11.041339','operator@old-host','cli','cost_centre.set','support','{"code": "5200", "since": "1970-01-02"}');
INSERT INTO "audit_log" VALUES(4,'2025-01-15 10:00:13.497899','operator@old-host','cli','budget.set','hard budget of $5 in total for team ''support''','{}');
INSERT INTO "audit_log" VALUES(5,'2025-01-15 10:00:16.589617','operator@old-host','cli','budget.set','soft budget of 10 tokens a month for team ''support''','{}');
INSERT INTO "audit_log" VALUES(6,'2025-01-15 10:00:19.605251','operator@old-host','cli','budget.set','hard budget of 50 steps in total for each run of team ''support''','{}');
INSERT INTO "audit_log" VALUES(7,'2025-01-15 10:00:21.085823','operator@old-host','cli','budget.set','hard budget of $0 a day for team ''Société''','{}');
INSERT INTO "audit_log" VALUES(8,'2025-01-15 10:00:22.523215','operator@old-host','cli','limit.set','limit of 1,000 requests a minute for team ''support''','{}');
INSERT INTO "audit_log" VALUES(9,'2025-01-15 10:00:24.051192','operator@old-host','cli','key.create','key_29e91eb1a041','{"name": "retired", "team": "support", "role": "member"}');
INSERT INTO "audit_log" VALUES(10,'2025-01-15 10:00:25.706282','operator@old-host','cli','key.revoke','key_29e91eb1a041','{"name": "retired", "team": "support", "role": "member"}');
INSERT INTO "audit_log" VALUES(11,'2025-01-15 10:00:27.176297','operator@old-host','cli','key.create','key_e80eff90a8b5','{"name": "app", "team": "support", "role": "member"}');
INSERT INTO "audit_log" VALUES(12,'2025-01-15 10:00:28.657720','operator@old-host','cli','key.create','key_d67b95a91387','{"name": "spent", "team": "Soci\u00e9t\u00e9", "role": "member"}');
INSERT INTO "audit_log" VALUES(13,'2025-01-15 10:00:30.236558','operator@old-host','cli','key.create','key_5342dbcda9ec','{"name": "admin", "role": "admin"}');
INSERT INTO "audit_log" VALUES(14,'2025-02-15 10:00:00.990407','operator@old-host','cli','month.close','2025-01','{}');
INSERT INTO "audit_log" VALUES(15,'2025-02-15 10:00:02.891913','operator@old-host','cli','ledger.reprice','2025-01-15 to 2025-01-15','{"rows": 2, "change_usd": "-0.00004"}');
CREATE TABLE background_responses (
	row_id TEXT NOT NULL, 
	response_id TEXT NOT NULL, 
	team TEXT NOT NULL, 
	provider TEXT NOT NULL, 
	model TEXT NOT NULL, 
	due_at DATETIME NOT NULL, 
	PRIMARY KEY (row_id)
);
INSERT INTO "background_responses" VALUES('req_195090d0c7ec6576cfc914f259185-1','resp_background','support','openai','m','2025-02-15 10:00:04.995874');
CREATE TABLE batch_lines (
	batch_id TEXT NOT NULL, 
	line_key TEXT NOT NULL, 
	in_doubt TEXT NOT NULL, 
	PRIMARY KEY (batch_id, line_key)
);
INSERT INTO "batch_lines" VALUES('req_195090d0c5139f7b048d3477685c1','1ba3c523e770f3313cc91ab1','{"id":"req_195090d0c5139f7b048d3477685c1_1-1","kind":"usage","corrects":null,"request_id":"req_195090d0c5139f7b048d3477685c1_1","attempt":1,"started_at":"2025-02-15T10:00:04.953737Z","team":"support","key":"app","key_id":"key_e80eff90a8b5","user":"","feature":"","run":"","tags":{},"api":"openai-chat","requested_model":"openai/m","provider":"openai","model":"m","status":"interrupted","error":null,"estimated":true,"input_tokens":12,"cache_read_tokens":0,"cache_write_tokens":0,"output_tokens":100,"reasoning_tokens":0,"cost_nanos":506000,"overrun_nanos":0,"charges":[{"model":"m","class":"input","quantity":12,"rate":"0.5","per":1000000,"cost_usd":"0.000006"},{"model":"m","class":"output","quantity":100,"rate":"5","per":1000000,"cost_usd":"0.0005"}],"first_price":null,"service_tier":"batch","region":null,"provider_request_id":null,"response_id":null,"max_tokens":100,"cut_short":false,"latency_ms":null,"ttft_ms":null,"lever":null,"baseline_nanos":null,"failed_check":null,"facts":{"at_s":1739613604,"input_tokens":23,"max_tokens":100},"decision":{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true},"gateway_id":"","sequence":0}
');
INSERT INTO "batch_lines" VALUES('req_195090d0c5139f7b048d3477685c1','78c75aee12eacf55ab4b0120','{"id":"req_195090d0c5139f7b048d3477685c1_2-1","kind":"usage","corrects":null,"request_id":"req_195090d0c5139f7b048d3477685c1_2","attempt":1,"started_at":"2025-02-15T10:00:04.953737Z","team":"support","key":"app","key_id":"key_e80eff90a8b5","user":"","feature":"","run":"","tags":{},"api":"openai-chat","requested_model":"openai/m","provider":"openai","model":"m","status":"interrupted","error":null,"estimated":true,"input_tokens":12,"cache_read_tokens":0,"cache_write_tokens":0,"output_tokens":100,"reasoning_tokens":0,"cost_nanos":506000,"overrun_nanos":0,"charges":[{"model":"m","class":"input","quantity":12,"rate":"0.5","per":1000000,"cost_usd":"0.000006"},{"model":"m","class":"output","quantity":100,"rate":"5","per":1000000,"cost_usd":"0.0005"}],"first_price":null,"service_tier":"batch","region":null,"provider_request_id":null,"response_id":null,"max_tokens":100,"cut_short":false,"latency_ms":null,"ttft_ms":null,"lever":null,"baseline_nanos":null,"failed_check":null,"facts":{"at_s":1739613604,"input_tokens":23,"max_tokens":100},"decision":{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true},"gateway_id":"","sequence":0}
');
CREATE TABLE batches (
	id TEXT NOT NULL, 
	team TEXT NOT NULL, 
	provider TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	held TEXT NOT NULL, 
	description TEXT NOT NULL, 
	remote_id TEXT, 
	given_file_id TEXT, 
	sent_file_id TEXT, 
	created_at DATETIME NOT NULL, 
	due_at DATETIME, 
	PRIMARY KEY (id)
);
INSERT INTO "batches" VALUES('req_195090d0c5139f7b048d3477685c1','support','openai','openai','[[{"team":"support","key_id":"key_e80eff90a8b5","feature":"","provider":"openai","model":"m","alias":"openai/m","user":"","run":""},[1012000,224,2]]]','{"id":"batch_102","object":"batch","completion_window":"24h","endpoint":"/v1/chat/completions","input_file_id":"file-101","status":"in_progress","created_at":1798610774}','batch_102','file-100','file-101','2025-02-15 10:00:04.953737','2025-02-15 10:00:07.343973');
CREATE TABLE budgets (
	id TEXT NOT NULL, 
	team TEXT NOT NULL, 
	key_id TEXT NOT NULL, 
	feature TEXT NOT NULL, 
	provider TEXT NOT NULL, 
	model TEXT NOT NULL, 
	alias TEXT NOT NULL, 
	user TEXT NOT NULL, 
	run TEXT NOT NULL, 
	"each" TEXT NOT NULL, 
	period TEXT NOT NULL, 
	unit TEXT NOT NULL, 
	hard BOOLEAN NOT NULL, 
	amount BIGINT NOT NULL, 
	meter_epoch BIGINT NOT NULL, 
	thresholds JSON, 
	CONSTRAINT budgets_pkey PRIMARY KEY (id)
);
INSERT INTO "budgets" VALUES('bud_db070e790843cb1a','support','','','','','','','','','total','usd',1,5000000000,4,'null');
INSERT INTO "budgets" VALUES('bud_daa0e5bf9ae0ddaa','support','','','','','','','','','month','tokens',0,10,5,'null');
INSERT INTO "budgets" VALUES('bud_7465dcb4dee8ff22','support','','','','','','','','run','total','steps',1,50,6,'null');
INSERT INTO "budgets" VALUES('bud_90d634cc8fd4d741','Société','','','','','','','','','day','usd',1,0,7,'null');
CREATE TABLE closed_months (
	month TEXT NOT NULL, 
	ends_at DATETIME NOT NULL, 
	closed_at DATETIME NOT NULL, 
	timezone TEXT NOT NULL, 
	closed_by TEXT NOT NULL, 
	PRIMARY KEY (month)
);
INSERT INTO "closed_months" VALUES('2025-01','2025-02-01 00:00:00.000000','2025-02-15 10:00:00.984585','UTC','operator@old-host');
CREATE TABLE console_sessions (
	digest TEXT NOT NULL, 
	expires_at DATETIME NOT NULL, 
	key_id TEXT, 
	name TEXT NOT NULL, 
	groups JSON NOT NULL, 
	PRIMARY KEY (digest)
);
INSERT INTO "console_sessions" VALUES('8598295cea9778c4b63cd30ed05f34b8099750b71f3f3aca92f5dd97f3e731b5','2025-01-15 18:00:32.567063','key_5342dbcda9ec','admin (key_5342dbcda9ec)','[]');
CREATE TABLE cost_centres (
	team TEXT NOT NULL, 
	since DATE NOT NULL, 
	code TEXT NOT NULL, 
	PRIMARY KEY (team, since)
);
INSERT INTO "cost_centres" VALUES('support','1970-01-02','5200');
CREATE TABLE gateways (
	id TEXT NOT NULL, 
	host TEXT NOT NULL, 
	journal TEXT NOT NULL, 
	timezone TEXT NOT NULL, 
	seen_at DATETIME NOT NULL, 
	closed_at DATETIME, 
	stored_sequence BIGINT NOT NULL, 
	audit JSON, 
	CONSTRAINT gateways_pkey PRIMARY KEY (id)
);
INSERT INTO "gateways" VALUES('reprice-30f8fe080520','old-host','reprice-30f8fe080520','','2025-02-15 10:00:02.876996','2025-02-15 10:00:02.888704',2,NULL);
INSERT INTO "gateways" VALUES('gw_67b065a4e54b5353','old-host','/srv/tallygate/data/journal/gw_67b065a4e54b5353','UTC','2025-02-15 10:00:06.804325',NULL,1,NULL);
CREATE TABLE installation (
	id TEXT NOT NULL, 
	version BIGINT NOT NULL
);
INSERT INTO "installation" VALUES('259644f39ff8',16);
CREATE TABLE ledger_rollups (
	span_s INTEGER NOT NULL, 
	start_s BIGINT NOT NULL, 
	series TEXT NOT NULL, 
	team TEXT NOT NULL, 
	key_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	feature TEXT NOT NULL, 
	provider TEXT NOT NULL, 
	model TEXT NOT NULL, 
	status TEXT NOT NULL, 
	requests BIGINT NOT NULL, 
	input_tokens BIGINT NOT NULL, 
	cache_read_tokens BIGINT NOT NULL, 
	cache_write_tokens BIGINT NOT NULL, 
	output_tokens BIGINT NOT NULL, 
	reasoning_tokens BIGINT NOT NULL, 
	cost_nanos BIGINT NOT NULL, 
	overrun_nanos BIGINT NOT NULL, 
	unpriced_requests BIGINT NOT NULL, 
	estimated_requests BIGINT NOT NULL, 
	cut_short_requests BIGINT NOT NULL, 
	CONSTRAINT ledger_rollups_pkey PRIMARY KEY (span_s, start_s, series)
);
INSERT INTO "ledger_rollups" VALUES(900,1736935200,'fd7a59e33e0de646315c3005295f63fc','Société','key_d67b95a91387','spent','','openai','m','refused',1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(900,1736935200,'3a0b7158b04ecfdfce1903e951870907','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok',2,20,0,0,4,0,80000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(900,1736935200,'b93c4365d72184beeeb97323f1f20e8b','support','key_e80eff90a8b5','app','','openai','m','ok',2,110,0,0,22,0,330000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(900,1736935200,'89d5c6ca73f6b521fd0a0990aec7f158','support','key_e80eff90a8b5','app','','openai','rejected','error',1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(900,1736935200,'0d04c119da87916cbd0dc086725aa8e9','support','key_e80eff90a8b5','app','faq','openai','m','cached',1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(900,1736935200,'8bb14a87553a0622026dd5aa17a30ca2','support','key_e80eff90a8b5','app','faq','openai','m','ok',1,10,0,0,2,0,30000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(86400,1736899200,'fd7a59e33e0de646315c3005295f63fc','Société','key_d67b95a91387','spent','','openai','m','refused',1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(86400,1736899200,'3a0b7158b04ecfdfce1903e951870907','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok',2,20,0,0,4,0,80000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(86400,1736899200,'b93c4365d72184beeeb97323f1f20e8b','support','key_e80eff90a8b5','app','','openai','m','ok',2,110,0,0,22,0,330000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(86400,1736899200,'89d5c6ca73f6b521fd0a0990aec7f158','support','key_e80eff90a8b5','app','','openai','rejected','error',1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(86400,1736899200,'0d04c119da87916cbd0dc086725aa8e9','support','key_e80eff90a8b5','app','faq','openai','m','cached',1,0,0,0,0,0,0,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(86400,1736899200,'8bb14a87553a0622026dd5aa17a30ca2','support','key_e80eff90a8b5','app','faq','openai','m','ok',1,10,0,0,2,0,30000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(1,1736935200,'3a0b7158b04ecfdfce1903e951870907','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok',0,0,0,0,0,0,40000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(1,1738368000,'3a0b7158b04ecfdfce1903e951870907','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok',0,0,0,0,0,0,-40000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(900,1739613600,'b93c4365d72184beeeb97323f1f20e8b','support','key_e80eff90a8b5','app','','openai','m','ok',1,10,0,0,2,0,30000,0,0,0,0);
INSERT INTO "ledger_rollups" VALUES(86400,1739577600,'b93c4365d72184beeeb97323f1f20e8b','support','key_e80eff90a8b5','app','','openai','m','ok',1,10,0,0,2,0,30000,0,0,0,0);
CREATE TABLE ledger_rows (
	id TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	request_id TEXT NOT NULL, 
	gateway_id TEXT NOT NULL, 
	attempt INTEGER NOT NULL, 
	started_at DATETIME NOT NULL, 
	recorded_at DATETIME NOT NULL, 
	team TEXT NOT NULL, 
	key_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	feature TEXT NOT NULL, 
	provider TEXT NOT NULL, 
	model TEXT NOT NULL, 
	status TEXT NOT NULL, 
	user TEXT NOT NULL, 
	run TEXT NOT NULL, 
	api TEXT NOT NULL, 
	requested_model TEXT NOT NULL, 
	tags JSON NOT NULL, 
	charges JSON NOT NULL, 
	estimated BOOLEAN NOT NULL, 
	cut_short BOOLEAN NOT NULL, 
	input_tokens BIGINT NOT NULL, 
	cache_read_tokens BIGINT NOT NULL, 
	cache_write_tokens BIGINT NOT NULL, 
	output_tokens BIGINT NOT NULL, 
	reasoning_tokens BIGINT NOT NULL, 
	overrun_nanos BIGINT NOT NULL, 
	sequence BIGINT NOT NULL, 
	cost_nanos BIGINT, 
	max_tokens BIGINT, 
	latency_ms BIGINT, 
	ttft_ms BIGINT, 
	corrects TEXT, 
	error TEXT, 
	service_tier TEXT, 
	provider_request_id TEXT, response_id TEXT, facts JSON, decision JSON, region TEXT, first_price BOOLEAN, booked_at DATETIME, lever TEXT, baseline_nanos BIGINT, failed_check TEXT, 
	CONSTRAINT ledger_rows_pkey PRIMARY KEY (id)
);
INSERT INTO "ledger_rows" VALUES('req_194696852d8791556720fa5ff9575-1','usage','req_194696852d8791556720fa5ff9575','gw_67878740d2107480',1,'2025-01-15 10:00:32.218335','2025-01-15 10:00:32.371412','support','key_e80eff90a8b5','app','','openai','m','ok','ada','run-1','openai-chat','openai/m','{"env":"prod"}','[{"model":"m","class":"input","quantity":10,"rate":"1","per":1000000,"cost_usd":"0.00001"},{"model":"m","class":"output","quantity":2,"rate":"10","per":1000000,"cost_usd":"0.00002"}]',0,0,10,0,0,2,0,0,1,30000,4096,7,7,NULL,NULL,NULL,'chatcmpl-1',NULL,'{"at_s":1736935232,"input_tokens":26,"stream":true,"budget_used":0.0}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_194696852ee538e3116fbe6a2b4bf-1','usage','req_194696852ee538e3116fbe6a2b4bf','gw_67878740d2107480',1,'2025-01-15 10:00:32.242348','2025-01-15 10:00:32.371412','Société','key_d67b95a91387','spent','','openai','m','refused','','','openai-chat','openai/m','{}','[]',0,0,0,0,0,0,0,0,2,0,NULL,NULL,NULL,NULL,'budget_exceeded',NULL,NULL,NULL,'{"at_s":1736935232,"input_tokens":19}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_194696852f45ff945f792474febbb-1','usage','req_194696852f45ff945f792474febbb','gw_67878740d2107480',1,'2025-01-15 10:00:32.245495','2025-01-15 10:00:32.371412','support','key_e80eff90a8b5','app','','openai','rejected','error','','','openai-chat','openai/rejected','{}','[]',0,0,0,0,0,0,0,0,3,0,4096,2,NULL,NULL,'provider_http_404',NULL,NULL,NULL,'{"at_s":1736935232,"input_tokens":20,"budget_used":1.2}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_194696852fb7765cdaf8d60de3e68-1','usage','req_194696852fb7765cdaf8d60de3e68','gw_67878740d2107480',1,'2025-01-15 10:00:32.252217','2025-01-15 10:00:32.371412','support','key_e80eff90a8b5','app','faq','openai','m','ok','','','openai-chat','openai/m','{}','[{"model":"m","class":"input","quantity":10,"rate":"1","per":1000000,"cost_usd":"0.00001"},{"model":"m","class":"output","quantity":2,"rate":"10","per":1000000,"cost_usd":"0.00002"}]',0,0,10,0,0,2,0,0,4,30000,4096,2,NULL,NULL,NULL,NULL,'chatcmpl-1',NULL,'{"at_s":1736935232,"input_tokens":19,"budget_used":1.2}','{"version":"c5a174dfae31","rules":["remember-faq","batches"],"by":{"cache":"remember-faq","batch":"batches"},"cache":{"ttl_s":3600.0},"batch":true}','',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_194696853016d214ab17bb8c71a03-1','usage','req_194696853016d214ab17bb8c71a03','gw_67878740d2107480',1,'2025-01-15 10:00:32.258098','2025-01-15 10:00:32.371412','support','key_e80eff90a8b5','app','faq','openai','m','cached','','','openai-chat','openai/m','{}','[]',0,0,0,0,0,0,0,0,5,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"at_s":1736935232,"input_tokens":19}','{"version":"c5a174dfae31","rules":["remember-faq","batches"],"by":{"cache":"remember-faq","batch":"batches"},"cache":{"ttl_s":3600.0},"batch":true}',NULL,NULL,NULL,'cache',30000,NULL);
INSERT INTO "ledger_rows" VALUES('req_19469685304ff9aeef82f02cc4fd2-1','usage','req_19469685304ff9aeef82f02cc4fd2','gw_67878740d2107480',1,'2025-01-15 10:00:32.263055','2025-01-15 10:00:32.371412','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok','','','anthropic-messages','anthropic/claude-sonnet-4-5','{}','[{"model":"claude-sonnet-4-5","class":"input","quantity":10,"rate":"3","per":1000000,"cost_usd":"0.00003"},{"model":"claude-sonnet-4-5","class":"output","quantity":2,"rate":"15","per":1000000,"cost_usd":"0.00003"}]',0,0,10,0,0,2,0,0,6,60000,100,4,NULL,NULL,NULL,NULL,'msg_1',NULL,'{"at_s":1736935232,"input_tokens":2754,"max_tokens":100,"budget_used":2.4}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_1946968530d33e584c39208157593-1','usage','req_1946968530d33e584c39208157593','gw_67878740d2107480',1,'2025-01-15 10:00:32.270947','2025-01-15 10:00:32.371412','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok','','','anthropic-messages','anthropic/claude-sonnet-4-5','{}','[{"model":"claude-sonnet-4-5","class":"input","quantity":10,"rate":"3","per":1000000,"cost_usd":"0.00003"},{"model":"claude-sonnet-4-5","class":"output","quantity":2,"rate":"15","per":1000000,"cost_usd":"0.00003"}]',0,0,10,0,0,2,0,0,7,60000,100,3,NULL,NULL,NULL,NULL,'msg_1',NULL,'{"at_s":1736935232,"input_tokens":2754,"max_tokens":100,"budget_used":3.6}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_1946968531570c0f2ac033fbdaf12-1','usage','req_1946968531570c0f2ac033fbdaf12','gw_67878740d2107480',1,'2025-01-15 10:00:32.278388','2025-01-15 10:00:32.371412','support','key_e80eff90a8b5','app','','openai','m','ok','','','openai-responses','openai/m','{}','[{"model":"m","class":"input","quantity":100,"rate":"1","per":1000000,"cost_usd":"0.0001"},{"model":"m","class":"output","quantity":20,"rate":"10","per":1000000,"cost_usd":"0.0002"}]',0,0,100,0,0,20,0,0,8,300000,4096,2,NULL,NULL,NULL,NULL,'resp_stored','resp_stored','{"at_s":1736935232,"input_tokens":10,"budget_used":4.8}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_19469685304ff9aeef82f02cc4fd2-1-repriced-1','adjustment','req_19469685304ff9aeef82f02cc4fd2','reprice-30f8fe080520',1,'2025-01-15 10:00:32.263055','2025-02-15 10:00:02.880605','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok','','','anthropic-messages','anthropic/claude-sonnet-4-5','{}','[{"model":"claude-sonnet-4-5","class":"input","quantity":-10,"rate":"3","per":1000000,"cost_usd":"-0.00003"},{"model":"claude-sonnet-4-5","class":"output","quantity":-2,"rate":"15","per":1000000,"cost_usd":"-0.00003"},{"model":"claude-sonnet-4-5","class":"input","quantity":10,"rate":"2","per":1000000,"cost_usd":"0.00002"},{"model":"claude-sonnet-4-5","class":"output","quantity":2,"rate":"10","per":1000000,"cost_usd":"0.00002"}]',0,0,0,0,0,0,0,0,1,-20000,100,NULL,NULL,'req_19469685304ff9aeef82f02cc4fd2-1',NULL,NULL,'msg_1',NULL,'{"at_s":1736935232,"input_tokens":2754,"max_tokens":100,"budget_used":2.4}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',0,'2025-02-01 00:00:00.000000',NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_1946968530d33e584c39208157593-1-repriced-1','adjustment','req_1946968530d33e584c39208157593','reprice-30f8fe080520',1,'2025-01-15 10:00:32.270947','2025-02-15 10:00:02.880605','support','key_e80eff90a8b5','app','','anthropic','claude-sonnet-4-5','ok','','','anthropic-messages','anthropic/claude-sonnet-4-5','{}','[{"model":"claude-sonnet-4-5","class":"input","quantity":-10,"rate":"3","per":1000000,"cost_usd":"-0.00003"},{"model":"claude-sonnet-4-5","class":"output","quantity":-2,"rate":"15","per":1000000,"cost_usd":"-0.00003"},{"model":"claude-sonnet-4-5","class":"input","quantity":10,"rate":"2","per":1000000,"cost_usd":"0.00002"},{"model":"claude-sonnet-4-5","class":"output","quantity":2,"rate":"10","per":1000000,"cost_usd":"0.00002"}]',0,0,0,0,0,0,0,0,2,-20000,100,NULL,NULL,'req_1946968530d33e584c39208157593-1',NULL,NULL,'msg_1',NULL,'{"at_s":1736935232,"input_tokens":2754,"max_tokens":100,"budget_used":3.6}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',0,'2025-02-01 00:00:00.000000',NULL,NULL,NULL);
INSERT INTO "ledger_rows" VALUES('req_195090d0c8bffc8105e1b66d0773a-1','usage','req_195090d0c8bffc8105e1b66d0773a','gw_67b065a4e54b5353',1,'2025-02-15 10:00:05.004153','2025-02-15 10:00:05.201185','support','key_e80eff90a8b5','app','','openai','m','ok','','','openai-chat','openai/m','{}','[{"model":"m","class":"input","quantity":10,"rate":"1","per":1000000,"cost_usd":"0.00001"},{"model":"m","class":"output","quantity":2,"rate":"10","per":1000000,"cost_usd":"0.00002"}]',0,0,10,0,0,2,0,0,1,30000,4096,2,NULL,NULL,NULL,NULL,'chatcmpl-1',NULL,'{"at_s":1739613605,"input_tokens":19,"budget_used":0.000088}','{"version":"c5a174dfae31","rules":["batches"],"by":{"batch":"batches"},"batch":true}','',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE lever_sums (
	start_s BIGINT NOT NULL, 
	team TEXT NOT NULL, 
	feature TEXT NOT NULL, 
	lever TEXT NOT NULL, 
	calls BIGINT NOT NULL, 
	extra_calls BIGINT NOT NULL, 
	baseline_nanos BIGINT NOT NULL, 
	cost_nanos BIGINT NOT NULL, 
	PRIMARY KEY (start_s, team, feature, lever)
);
INSERT INTO "lever_sums" VALUES(1736935200,'support','faq','cache',1,0,30000,0);
CREATE TABLE lint_findings (
	start_s BIGINT NOT NULL, 
	series TEXT NOT NULL, 
	team TEXT NOT NULL, 
	feature TEXT NOT NULL, 
	model TEXT NOT NULL, 
	rule TEXT NOT NULL, 
	path TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	calls BIGINT NOT NULL, 
	tokens_lost BIGINT NOT NULL, 
	lost_nanos BIGINT NOT NULL, 
	unpriced_calls BIGINT NOT NULL, 
	PRIMARY KEY (start_s, series)
);
INSERT INTO "lint_findings" VALUES(1736935200,'cade601509360bdfe35257bc031a47f9','support','','anthropic/claude-sonnet-4-5','below-minimum','system[0]','marker',2,0,0,0);
CREATE TABLE lint_key (
	secret TEXT NOT NULL
);
INSERT INTO "lint_key" VALUES('d533929c98184c02cf7759e404f2be99c8060f0d64d2d8250db3c03bcc9a1565');
CREATE TABLE provider_files (
	id TEXT NOT NULL, 
	team TEXT NOT NULL, 
	provider TEXT NOT NULL, 
	purpose TEXT NOT NULL, 
	description TEXT NOT NULL, 
	batch_id TEXT, 
	created_at DATETIME NOT NULL, 
	expires_at DATETIME, 
	PRIMARY KEY (id)
);
INSERT INTO "provider_files" VALUES('file-100','support','openai','batch','{"id":"file-100","object":"file","bytes":339,"created_at":1798610774,"filename":"lines.jsonl","purpose":"batch","status":"processed"}',NULL,'2025-02-15 10:00:04.933651',NULL);
INSERT INTO "provider_files" VALUES('file-101','','openai','batch','{"id":"file-101","object":"file","bytes":302,"created_at":1798610774,"filename":"req_195090d0c5139f7b048d3477685c1.jsonl","purpose":"batch","status":"processed"}',NULL,'2025-02-15 10:00:04.964192',NULL);
CREATE TABLE rate_limits (
	team TEXT NOT NULL, 
	key_id TEXT NOT NULL, 
	rate TEXT NOT NULL, 
	amount BIGINT NOT NULL, 
	CONSTRAINT rate_limits_pkey PRIMARY KEY (team, key_id, rate)
);
INSERT INTO "rate_limits" VALUES('support','','requests',1000);
CREATE TABLE run_outcomes (
	team TEXT NOT NULL, 
	run TEXT NOT NULL, 
	outcome TEXT NOT NULL, 
	posted_at DATETIME NOT NULL, 
	PRIMARY KEY (team, run)
);
INSERT INTO "run_outcomes" VALUES('support','run-1','resolved','2025-01-15 10:00:32.230485');
CREATE TABLE teams (
	name TEXT NOT NULL, 
	folded_name TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	CONSTRAINT teams_pkey PRIMARY KEY (name), 
	CONSTRAINT teams_folded_name UNIQUE (folded_name)
);
INSERT INTO "teams" VALUES('support','support','2025-01-15 10:00:05.337735');
INSERT INTO "teams" VALUES('Société','société','2025-01-15 10:00:07.589696');
CREATE INDEX alerts_by_due ON alerts (due_at);
CREATE INDEX ledger_rows_by_gateway ON ledger_rows (gateway_id, sequence);
CREATE INDEX ledger_rows_by_time ON ledger_rows (started_at, id);
CREATE INDEX ledger_rows_by_user ON ledger_rows (user, started_at);
CREATE INDEX ledger_rows_by_run ON ledger_rows (run, started_at);
CREATE INDEX ledger_rows_by_response ON ledger_rows (response_id) WHERE response_id IS NOT NULL;
CREATE INDEX background_responses_by_id ON background_responses (response_id);
CREATE INDEX ledger_rows_by_booking ON ledger_rows (booked_at, started_at, id) WHERE booked_at IS NOT NULL;
CREATE INDEX ledger_rows_by_team ON ledger_rows (team, started_at);
CREATE INDEX batches_by_remote_id ON batches (remote_id);
CREATE INDEX batches_by_team ON batches (team, created_at);
CREATE INDEX batches_by_due ON batches (due_at);
CREATE INDEX provider_files_by_team ON provider_files (team, created_at);
COMMIT;
