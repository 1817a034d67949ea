//! Every [`Operation`](super::Operation) and its permission. CONTRIBUTING.md shows how to add one.

pub mod backups;
pub mod environments;
pub mod graph;
pub mod hiera;
pub mod hosts;
pub mod jobs;
pub mod lists;
pub mod plans;
pub mod requests;
pub mod secrets;
pub mod state;
pub mod supervision;
pub mod templates;
pub mod tokens;
pub mod traces;
pub mod volumes;

use utoipa_axum::router::UtoipaMethodRouter;

use super::{Need, route, route_with};

/// The string in each row is the released `operationId`, which generated clients use as a name.
pub fn table<S: Clone + Send + Sync + 'static>() -> Vec<(Need, UtoipaMethodRouter<S>)> {
    vec![
        (Need::HIERA, route_with::<hiera::LookUpData, _, _>("_data", hiera::serve_data)),
        (Need::HIERA, route_with::<hiera::LookUpKey, _, _>("_value", hiera::serve_key)),
        (Need::HIERA, route_with::<hiera::Classify, _, _>("_classify", hiera::serve_enc)),
        (Need::HIERA, route::<hiera::ListCertnames, _>("_certnames")),
        (Need::HIERA, route::<hiera::ExportHierarchy, _>("_export")),
        (Need::HIERA, route::<hiera::ShowInventory, _>("_inventory")),
        (Need::READ, route::<environments::ListEnvironments, _>("_list")),
        (Need::READ, route::<environments::ShowEnvironment, _>("_show")),
        (Need::READ, route::<environments::ListHistory, _>("_history")),
        (Need::READ, route::<environments::FindDrift, _>("_drift")),
        (Need::READ, route::<graph::Draw, _>("_graph")),
        (Need::READ, route::<lists::ListGoals, _>("_goals")),
        (Need::READ, route::<lists::ListRoles, _>("_roles")),
        (Need::READ, route::<lists::ListTasks, _>("_tasks")),
        (Need::READ, route_with::<lists::ListInstances, _, _>("_list", lists::serve_instances)),
        (Need::READ, route::<plans::ShowPendingPlan, _>("_pending_plan")),
        (Need::READ, route::<secrets::ListSecrets, _>("_secrets")),
        (Need::READ, route::<supervision::CheckStatus, _>("_status")),
        (Need::READ, route::<supervision::ListDecisions, _>("_decisions")),
        (Need::READ, route::<supervision::ListChecks, _>("_checks")),
        (Need::READ, route::<supervision::ListSamples, _>("_samples")),
        (Need::READ, route::<volumes::ListVolumes, _>("_volumes")),
        (Need::READ, route::<jobs::ListJobs, _>("_jobs")),
        (Need::READ, route::<backups::ListBackups, _>("_backups")),
        (Need::READ_ALL, route::<hosts::ListHosts, _>("_hosts")),
        (Need::PLAN, route::<plans::ShowPlanFile, _>("_plan_file")),
        (Need::REQUEST, route::<templates::ListTemplates, _>("_list")),
        (Need::REQUEST, route::<templates::ShowTemplate, _>("_show")),
        (Need::REQUEST, route::<requests::ListRequests, _>("_requests")),
        (Need::REQUEST, route::<requests::ShowRequest, _>("_request")),
        (Need::REQUEST, route::<requests::CreateRequest, _>("_ask")),
        (Need::REQUEST, route::<requests::ActOnRequest, _>("_act")),
        (Need::OPERATE, route::<environments::AddEnvironment, _>("_add")),
        // A no-op run executes the checks of the code, such as `unless`, on the instances.
        (Need::OPERATE, route::<environments::FindResourceDrift, _>("_resource_drift")),
        (Need::OPERATE, route::<plans::Halt, _>("_halt")),
        (Need::OPERATE, route::<supervision::Instruct, _>("_instruct")),
        (Need::OPERATE, route::<volumes::PurgeVolume, _>("_purge")),
        (Need::OPERATE, route::<jobs::StopJob, _>("_stop_job")),
        (Need::OPERATE, route::<backups::CreateBackups, _>("_create_backups")),
        (Need::OPERATE, route::<backups::VerifyBackup, _>("_verify_backup")),
        // A token that can break an environment must not be able to delete its backups too.
        (Need::OPERATE_ALL, route::<backups::DeleteBackup, _>("_delete_backup")),
        // A trace holds the spec, its files and its parameters, so `read` is not enough.
        (Need::OPERATE, route::<traces::ListTraces, _>("_list")),
        (Need::OPERATE, route::<traces::ShowTrace, _>("_show")),
        (Need::OPERATE_ALL, route::<state::ExportState, _>("_export_state")),
        (Need::OPERATE_ALL, route::<state::ImportState, _>("_import_state")),
        (Need::OPERATE_ALL, route::<state::ImportBackedUpState, _>("_import_backed_up_state")),
        (Need::OPERATE_ALL, route::<templates::Publish, _>("_publish")),
        (Need::OPERATE_ALL, route::<templates::WithdrawTemplate, _>("_withdraw")),
        (Need::OPERATE_ALL, route::<tokens::ListTokens, _>("_tokens")),
        (Need::OPERATE_ALL, route::<tokens::CreateToken, _>("_create_token")),
        (Need::OPERATE_ALL, route::<tokens::RevokeToken, _>("_revoke_token")),
    ]
}
